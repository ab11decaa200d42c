// NVIDIA's instructions, from compute capability 8.0 on. twins.cl says in plain OpenCL C what each one does.
#define SF_INLINE static inline __attribute__((always_inline))
#define SF_HAS_PTX
#define SF_ADDRESS(pointer) ((uint)(size_t)(pointer))

SF_INLINE uint sf_pack_f16(float2 x) {
  uint bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x.y), "f"(x.x));
  return bits;
}

SF_INLINE float2 sf_unpack_f16(uint bits) {
  float low, high;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(low), "=f"(high) : "r"(bits));
  return (float2)(low, high);
}

#define SF_UNARY(name, instruction) \
  SF_INLINE float name(float x) { float y; asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); return y; }
#define SF_BINARY(name, instruction) \
  SF_INLINE float name(float a, float b) { float y; asm(instruction " %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
SF_UNARY(sf_exp2, "ex2.approx.ftz.f32")
SF_UNARY(sf_reciprocal, "rcp.approx.ftz.f32")
SF_BINARY(sf_maximum, "max.NaN.f32")
SF_BINARY(sf_minimum, "min.NaN.f32")

#define SF_COPY(name, cache)                                                     \
  SF_INLINE void name(__local float4 *to, __global const void *from, bool is_inside) { \
    asm volatile("cp.async." cache ".shared.global [%0], [%1], 16, %2;"          \
                 :: "r"(SF_ADDRESS(to)), "l"(from), "r"(is_inside ? 16 : 0) : "memory"); \
  }
SF_COPY(sf_copy, "cg")
SF_COPY(sf_copy_cached, "ca")
#define sf_commit_copies() asm volatile("cp.async.commit_group;" ::: "memory")
#define sf_await_copies(pending) asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory")

SF_INLINE float sf_shuffle(float x, int distance) {
  float y;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(y) : "f"(x), "r"(distance));
  return y;
}

#define SF_LOAD_MATRICES(name, turn)                                                        \
  SF_INLINE uint4 name(__local float4 *row) {                                               \
    uint a, b, c, d;                                                                        \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" turn ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(SF_ADDRESS(row)) : "memory");   \
    return (uint4)(a, b, c, d);                                                             \
  }
SF_LOAD_MATRICES(sf_load_matrices, "")
SF_LOAD_MATRICES(sf_load_transposed, ".trans")

#define SF_MMA(name, shape, types, sum, kept)                                                    \
  SF_INLINE sum##4 name(uint4 left, uint2 right, sum##4 sums) {                                  \
    sum a = sums.x, b = sums.y, c = sums.z, d = sums.w;                                          \
    asm volatile("mma.sync.aligned." shape ".row.col." types " "                                 \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
                 : kept(a), kept(b), kept(c), kept(d)                                            \
                 : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y)); \
    return (sum##4)(a, b, c, d);                                                                 \
  }
SF_MMA(sf_mma_f16, "m16n8k16", "f32.f16.f16.f32", float, "+f")
SF_MMA(sf_mma_tf32, "m16n8k8", "f32.tf32.tf32.f32", float, "+f")
SF_MMA(sf_mma_bytes, "m16n8k32", "s32.u8.s8.s32", int, "+r")

// The driver compiles OpenCL C for sm_90, which refuses wgmma. So those instructions stand in comments, which the
// runtime opens as it retargets the driver's PTX to sm_90a. If that fails, it builds without SF_WGMMA.
#ifdef SF_WGMMA
#define sf_has_wgmma() true
#else
#define sf_has_wgmma() false
#endif
#define SF_90A "//sm_90a "
#define sf_publish_copies() asm volatile(SF_90A "fence.proxy.async.shared::cta;" ::: "memory")
#define sf_start_wgmma() asm volatile(SF_90A "wgmma.fence.sync.aligned;" ::: "memory")
#define sf_commit_wgmma() asm volatile(SF_90A "wgmma.commit_group.sync.aligned;" ::: "memory")
#define sf_await_wgmma() asm volatile(SF_90A "wgmma.wait_group.sync.aligned 0;" ::: "memory")

// Keeps the compiler from moving the use of these sums across the instructions above.
SF_INLINE float4 sf_pin(float4 sums) {
  float a = sums.x, b = sums.y, c = sums.z, d = sums.w;
  asm volatile("" : "+f"(a), "+f"(b), "+f"(c), "+f"(d) :: "memory");
  return (float4)(a, b, c, d);
}

// A matrix in local memory: where it starts, the distance between groups of eight lines, and how they are swizzled.
SF_INLINE ulong sf_describe(__local float4 *start, int line_cells) {
  uint swizzle = line_cells == 8 ? 1 : line_cells == 4 ? 2 : 3;
  return upsample((uint)(8 * line_cells) | swizzle << 30, (SF_ADDRESS(start) >> 4 & 0x3FFF) | 1u << 16);
}

// Were this get_local_id, all that the parts of a stretch work out from it would be hoisted to the top, and spilled.
SF_INLINE uint sf_item(void) {
  uint item;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(item));
  return item;
}

SF_INLINE uint sf_draw(__global uint *counter) {
  uint drawn;
  asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], 1;" : "=r"(drawn) : "l"(counter) : "memory");
  return drawn;
}

// A release holds its warp up, so it is left to another than the one that polls.
#define SF_RELEASER(items) ((items) - 1)
SF_INLINE void sf_release(__global uint *counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(counter) : "memory");
}

SF_INLINE uint sf_acquire(__global uint *counter) {
  uint count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

SF_INLINE ulong sf_nanoseconds(void) {
  ulong now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

#define sf_prefetch(address) asm volatile("prefetch.global.L2 [%0];" :: "l"(address))
#define sf_abort() asm volatile("trap;")
