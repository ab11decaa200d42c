// What each instruction of ptx.cl does, in plain OpenCL C, so that any device can check the kernels that use them.
// A warp is 32 neighbouring work-items. Its lanes see each other's registers through `shared`, which has two cells of
// 16 bytes for each work-item. That takes barriers, so every work-item of the group must make the same calls.
#define SF_INLINE static inline __attribute__((always_inline))
#define SF_LANE ((int)get_local_id(0) % 32)

SF_INLINE uint sf_pack_f16(float2 x) {
  uint bits;
  vstore_half2(x, 0, (__private half *)&bits);
  return bits;
}

SF_INLINE float2 sf_unpack_f16(uint bits) { return vload_half2(0, (__private half *)&bits); }

SF_INLINE float sf_exp2(float x) { return exp2(x); }
SF_INLINE float sf_reciprocal(float x) { return 1 / x; }
SF_INLINE float sf_maximum(float a, float b) { return isnan(a) || a > b ? a : b; }
SF_INLINE float sf_minimum(float a, float b) { return isnan(a) || a < b ? a : b; }

SF_INLINE void sf_copy(__local float4 *to, __global const void *from, bool is_inside) {
  uint4 cell = 0;
  if (is_inside) cell = *(__global const uint4 *)from;
  *to = as_float4(cell);
}
#define sf_copy_cached sf_copy
#define sf_commit_copies()
#define sf_await_copies(pending)

// Gives the words of the whole warp: eight for each lane, of which its `first` and `second` are the first six.
SF_INLINE __local uint *sf_show(uint4 first, uint2 second, __local float4 *shared) {
  __local uint *warp = (__local uint *)shared + get_local_id(0) / 32 * 256;
  barrier(CLK_LOCAL_MEM_FENCE);
  vstore4(first, 2 * SF_LANE, warp);
  vstore2(second, 4 * SF_LANE + 2, warp);
  barrier(CLK_LOCAL_MEM_FENCE);
  return warp;
}

SF_INLINE float sf_shuffle(float x, int distance, __local float4 *shared) {
  return as_float(sf_show(as_uint(x), 0, shared)[8 * (SF_LANE ^ distance)]);
}

// Four matrices of 8 x 8 halves. Lanes 8m to 8m + 7 point at the rows of matrix m. Of each matrix, a lane gets row
// lane / 4, columns 2 (lane % 4) and the next; or those of the transpose.
SF_INLINE uint4 sf_gather(__local float4 *row, bool transposed, __local float4 *shared) {
  __local uint *warp = sf_show(0, as_uint2((ulong)(size_t)row), shared);
  uint words[4];
  for (int matrix = 0; matrix < 4; matrix++) {
    ushort pair[2];
    for (int place = 0; place < 2; place++) {
      int down = SF_LANE / 4, across = 2 * (SF_LANE % 4) + place;
      ulong line = as_ulong(vload2(4 * (8 * matrix + (transposed ? across : down)) + 2, warp));
      pair[place] = ((__local ushort *)(size_t)line)[transposed ? down : across];
    }
    words[matrix] = upsample(pair[1], pair[0]);
  }
  return vload4(0, words);
}
#define sf_load_matrices(row, shared) sf_gather(row, false, shared)
#define sf_load_transposed(row, shared) sf_gather(row, true, shared)

// A word holds two halves, or one float of which the last 13 bits do not count.
SF_INLINE float sf_word_product(uint left, uint right, bool halves) {
  if (halves) return dot(sf_unpack_f16(left), sf_unpack_f16(right));
  return as_float(left & 0xFFFFE000) * as_float(right & 0xFFFFE000);
}

// The left fragment is 16 rows of 8 words. A lane has words lane % 4 and 4 further, of rows lane / 4 and 8 further.
SF_INLINE uint sf_left_word(__local uint *warp, int row, int word) {
  return warp[8 * (4 * (row % 8) + word % 4) + row / 8 + 2 * (word / 4)];
}

// The right fragment is 8 columns of 8 words. A lane has words lane % 4 and 4 further, of column lane / 4.
SF_INLINE uint sf_right_word(__local uint *warp, int column, int word) {
  return warp[8 * (4 * column + word % 4) + 4 + word / 4];
}

// A lane's sums are columns 2 (lane % 4) and the next, of rows lane / 4 and 8 further.
SF_INLINE float4 sf_mma(uint4 left, uint2 right, float4 sums, bool halves, __local float4 *shared) {
  __local uint *warp = sf_show(left, right, shared);
  float own[4] = {0, 0, 0, 0};
  for (int sum = 0; sum < 4; sum++) {
    int row = SF_LANE / 4 + 8 * (sum / 2), column = 2 * (SF_LANE % 4) + sum % 2;
    for (int word = 0; word < 8; word++)
      own[sum] += sf_word_product(sf_left_word(warp, row, word), sf_right_word(warp, column, word), halves);
  }
  return sums + vload4(0, own);
}
#define sf_mma_f16(left, right, sums, shared) sf_mma(left, right, sums, true, shared)
#define sf_mma_tf32(left, right, sums, shared) sf_mma(left, right, sums, false, shared)

// Here a word holds four bytes: unsigned on the left, and signed on the right.
SF_INLINE int4 sf_mma_bytes(uint4 left, uint2 right, int4 sums, __local float4 *shared) {
  __local uint *warp = sf_show(left, right, shared);
  int own[4];
  for (int sum = 0; sum < 4; sum++) {
    int row = SF_LANE / 4 + 8 * (sum / 2), column = 2 * (SF_LANE % 4) + sum % 2;
    int4 each = 0;
    for (int word = 0; word < 8; word++)
      each += convert_int4(as_uchar4(sf_left_word(warp, row, word))) *
              convert_int4(as_char4(sf_right_word(warp, column, word)));
    own[sum] = each.x + each.y + each.z + each.w;
  }
  return as_int4(as_uint4(sums) + as_uint4(vload4(0, own)));
}

// The product of floats for `tiles` right fragments, which lie in local memory from cell `start` of `block`, a line for
// each column.
// The hardware swizzles by the address: the bits above a cell's place in 128 bytes flip those of its place in a line.
SF_INLINE void sf_wgmma(float4 *sums, int tiles, uint4 left, __local float4 *block, int start, int line_cells,
                        bool halves, __local float4 *shared) {
  __local uint *warp = sf_show(left, 0, shared);
  for (int tile = 0; tile < tiles; tile++) {
    float own[4] = {0, 0, 0, 0};
    for (int sum = 0; sum < 4; sum++) {
      int row = SF_LANE / 4 + 8 * (sum / 2), column = 8 * tile + 2 * (SF_LANE % 4) + sum % 2;
      for (int word = 0; word < 8; word++) {
        int cell = start + column * line_cells + word / 4;
        __local uint *words = (__local uint *)(block + (cell ^ (cell / 8 % line_cells)));
        own[sum] += sf_word_product(sf_left_word(warp, row, word), words[word % 4], halves);
      }
    }
    sums[tile] += vload4(0, own);
  }
}
#define sf_has_wgmma() true
#define sf_publish_copies()
#define sf_start_wgmma()
#define sf_commit_wgmma()
#define sf_await_wgmma()
#define sf_pin(sums) (sums)

#define sf_item() get_local_id(0)

SF_INLINE uint sf_draw(__global uint *counter) { return atomic_inc(counter); }

// Between barriers, work-items may run one after another. So the one that polls must release first.
#define SF_RELEASER(items) 0
SF_INLINE void sf_release(__global uint *counter) {
  mem_fence(CLK_GLOBAL_MEM_FENCE);
  atomic_inc(counter);
}

SF_INLINE uint sf_acquire(__global uint *counter) {
  uint count = atomic_add(counter, 0);
  mem_fence(CLK_GLOBAL_MEM_FENCE);
  return count;
}

#define sf_nanoseconds() 0
#define sf_prefetch(address)
#define sf_abort()
