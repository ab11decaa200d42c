// Adds the products of four unsigned bytes and four signed ones. A driver's own macros say which form it has.
#if defined(cl_arm_integer_dot_product_int8)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#endif
static inline int sf_dot_bytes(int left, int right, int sum) {
#if defined(SF_HAS_PTX)
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(left), "r"(right));
  return sum;
#else
#if defined(__opencl_c_integer_dot_product_input_4x8bit_packed)
  int products = dot_4x8packed_us_int(as_uint(left), as_uint(right));
#elif defined(cl_arm_integer_dot_product_int8)
  // Arm's takes two signed operands, so 128 is taken from the left one, and made up for.
  int products = arm_dot(as_char4(left) ^ (char4)(-128), as_char4(right)) + 128 * arm_dot((char4)(1), as_char4(right));
#else
  int4 each = convert_int4(as_uchar4(left)) * convert_int4(as_char4(right));
  int products = each.x + each.y + each.z + each.w;
#endif
  return as_int(as_uint(sum) + as_uint(products));
#endif
}
