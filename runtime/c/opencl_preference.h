/* The kinds of OpenCL device, best first: the bits of CL_DEVICE_TYPE, and whether it must have memory of its own.
 * The first device of the best kind is chosen. Python reads this too, for `--device-profile native`. */
X(0x4, true) /* a discrete GPU */
X(0x4, false) /* any GPU */
X(0x8, false) /* an accelerator */
X(0xFFFFFFFF, false)
