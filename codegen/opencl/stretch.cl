// Runs the steps of a stretch in order, with a barrier across the device between one and the next.
//
// A step's work-groups are dealt into shares, and the shares of all steps are numbered in order. A real work-group draws
// the next number from a counter, waits until every share of the earlier steps has been counted as done, and runs its
// own. It waits only for shares that other groups have drawn, and a group that has drawn is running. So the stretch
// ends however few of its groups the device runs at a time, and each result is computed in the same way by whichever
// group gets it.
typedef struct {
  int first_share, shares, part, first_lookup, first_argument;
  uint ahead, ahead_lines;  // the constants that the next step will read, in lines of 128 bytes
} sf_step;
typedef struct {
  int buffer;
  uint line;
  int offset;
} sf_argument;
typedef struct {
  uint drawn, apart[31], done, further_apart[31];
  ulong starts[1];  // in nanoseconds, for each step and for the end
} sf_progress;

// Polls, of about a third of a microsecond each. Only a fault can use them up.
#define SF_PATIENCE (1 << 27)
#define SF_TENSOR(at) (__global void *)(buffers[own[at].buffer] + 128 * (size_t)own[at].line), own[at].offset
#define SF_EACH_GROUP(count) for (int group = share - step->first_share; group < (count); group += step->shares)

SF_INLINE int sf_floor_divide(int left, int right) { return right > 0 ? left / right - (left % right < 0) : 0; }

// `steps` has one more entry, whose first share is the number of shares. The arguments of all steps follow it.
__kernel __attribute__((reqd_work_group_size($items, 1, 1)))
void $name(__constant sf_step *steps, int first, int end, __global sf_progress *progress, __global int *status,
    int failure, $parameters) {
  __local float4 memory[$cells];
  __global uchar *__local buffers[$buffer_count];
  __local int next[2];
  if (get_local_id(0) == 0) { $keep_buffers }
  for (int number = first, has_worked = 0;; has_worked = 1) {
    if (get_local_id(0) == 0) {
      int drawn = sf_draw(&progress->drawn), before = steps[first].first_share;
      if (has_worked && number + 1 < end) sf_release(&progress->done);
      while (number < end && before + drawn >= steps[number + 1].first_share) number++;
      int awaited = steps[number].first_share - before, polls = 0;
      while (number < end && sf_acquire(&progress->done) < awaited) {
        if (++polls < SF_PATIENCE) continue;
        status[failure] = 1;
        sf_abort();
        number = end;
      }
      // Each group draws one number past the end. The last to do so leaves the counters ready for the next launch.
      bool is_last = before + drawn == steps[end].first_share + (int)get_num_groups(0) - 1;
      if (is_last) progress->drawn = progress->done = 0;
      if (number < end ? drawn == awaited : is_last) progress->starts[number] = sf_nanoseconds();
      next[0] = number, next[1] = before + drawn;
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    number = next[0];
    if (number == end) return;
    int share = next[1];
    __constant sf_step *step = steps + number;
    __constant sf_argument *own = (__constant sf_argument *)((__constant int *)steps + step->first_argument);
    SF_EACH_GROUP((int)(step->ahead_lines + $items - 1) / $items) {
      uint line = min(group * $items + (uint)get_local_id(0), step->ahead_lines - 1);
      sf_prefetch(buffers[0] + 128 * (size_t)(step->ahead + line));
    }
    switch (step->part) {
$cases
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  }
}
