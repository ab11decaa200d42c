// Runs the steps of a stretch in order, with a barrier across the device between one and the next.
//
// A step's work-groups are dealt into shares, and the shares of all steps are numbered in order. A real work-group draws
// a number from a counter, waits until every share of the earlier steps has been counted as done, and runs its own.
// It waits only for shares that other groups have drawn, and a group that has drawn is running. So the stretch ends
// however few of its groups the device runs at a time, and a result is the same whichever group computes it.
typedef struct {
  // A step that is independent of the one before it awaits only the shares that that one does.
  int first_share, shares, awaited, part, first_lookup, first_argument;
  uint ahead, ahead_lines;  // the constants that the next step will read, in lines of 128 bytes
} sf_step;
typedef struct {
  int buffer;
  uint line;
  int offset;
} sf_argument;
typedef struct {
  uint drawn, gone, apart[30], done, further_apart[31];
} sf_progress;
// After the counters: in nanoseconds, for each step and for the end.
#define SF_STARTS(progress) ((__global ulong *)((progress) + 1))
typedef struct {
  __global sf_progress *progress;
  __global int *failure;
  int step, awaited, drawn, patience;
  bool is_first, is_open;
} sf_gate;

// Polls in a whole launch, of about a third of a microsecond each. Only a fault can use them up.
#define SF_PATIENCE (1 << 27)
#define SF_TENSOR(at) (__global void *)(buffers[own[at].buffer] + 128 * (size_t)own[at].line), own[at].offset
#define SF_AWAITED(step) (one_at_a_time ? (step)->first_share : (step)->awaited)
#define SF_EACH_GROUP(count) for (int group = share; group < (count); group += step->shares)

SF_INLINE int sf_floor_divide(int left, int right) { return right > 0 ? left / right - (left % right < 0) : 0; }

// Waits for the earlier steps, once for each share. The next number is drawn now, so that it is there when needed.
SF_INLINE void sf_enter(sf_gate *gate) {
  if (get_local_id(0) == 0 && !gate->is_open) {
    while (sf_acquire(&gate->progress->done) < gate->awaited) {
      if (gate->patience-- > 0) continue;
      *gate->failure = 1;
      sf_abort();
      break;
    }
    if (gate->is_first) SF_STARTS(gate->progress)[gate->step] = sf_nanoseconds();
    gate->drawn = sf_draw(&gate->progress->drawn);
  }
  gate->is_open = true;
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
}

$parts
// `steps` has one more entry, whose first share is the number of shares. The arguments of all steps follow it.
__kernel __attribute__((reqd_work_group_size($items, 1, 1)))
void $name(__constant sf_step *steps, int first, int end, int one_at_a_time, __global sf_progress *progress,
    __global int *status, int failure, $parameters) {
  __local float4 memory[$cells] __attribute__((aligned(1024)));
  __global uchar *__local buffers[$buffer_count];
  __local int drawn;
  sf_gate gate = {progress, status + failure, first, 0, 0, SF_PATIENCE, false, false};
  if (get_local_id(0) == 0) {
    gate.drawn = sf_draw(&progress->drawn);
    $keep_buffers
  }
  for (int before = steps[first].first_share;;) {
    if (get_local_id(0) == 0) drawn = gate.drawn;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    bool is_awaited = gate.is_open && steps[gate.step].first_share < SF_AWAITED(steps + end - 1);
    if (get_local_id(0) == SF_RELEASER($items) && is_awaited) sf_release(&progress->done);
    int number = before + drawn;
    while (gate.step < end && number >= steps[gate.step + 1].first_share) gate.step++;
    if (gate.step == end) break;
    __constant sf_step *step = steps + gate.step;
    __constant sf_argument *own = (__constant sf_argument *)((__constant int *)steps + step->first_argument);
    int share = number - step->first_share;
    gate.awaited = SF_AWAITED(step) - before, gate.is_first = share == 0, gate.is_open = false;
    SF_EACH_GROUP((int)(step->ahead_lines + $items - 1) / $items) {
      uint line = group * $items + get_local_id(0);
      if (line < step->ahead_lines) sf_prefetch(buffers[0] + 128 * (size_t)(step->ahead + line));
    }
    switch (step->part) {
$cases
    }
    // At these sizes, the share may have had no work-groups.
    if (!gate.is_open) sf_enter(&gate);
  }
  // The last group to go leaves the counters ready for the next launch.
  if (get_local_id(0) == 0 && sf_draw(&progress->gone) == get_num_groups(0) - 1) {
    progress->drawn = progress->gone = progress->done = 0;
    SF_STARTS(progress)[end] = sf_nanoseconds();
  }
}
