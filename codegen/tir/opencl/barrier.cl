// Where a barrier might not be reached, as in a loop that might take no turn, PoCL adds one of its own after the
// barrier before it. If a branch follows that one directly, the new one lands in an arm of the branch, and then all
// work-items go the same way (https://github.com/pocl/pocl/pull/2235). A store that must stay keeps the two apart.
#ifdef POCL_DEVICE_ADDRESS_BITS
#define barrier(flags) do { barrier(flags); volatile int sf_passed = 1; } while (0)
#endif
