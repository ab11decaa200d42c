// Vectors and functions that are made of those instructions.
SF_INLINE float2 sf_widen2(uint bits) { return sf_unpack_f16(bits); }
SF_INLINE float4 sf_widen4(uint2 bits) { return (float4)(sf_widen2(bits.lo), sf_widen2(bits.hi)); }
SF_INLINE float8 sf_widen8(uint4 bits) { return (float8)(sf_widen4(bits.lo), sf_widen4(bits.hi)); }
SF_INLINE uint sf_narrow2(float2 x) { return sf_pack_f16(x); }
SF_INLINE uint2 sf_narrow4(float4 x) { return (uint2)(sf_narrow2(x.lo), sf_narrow2(x.hi)); }
SF_INLINE uint4 sf_narrow8(float8 x) { return (uint4)(sf_narrow4(x.lo), sf_narrow4(x.hi)); }

// A finite number stays finite as a half. The limit is infinite or NaN only if x is.
SF_INLINE float sf_saturate(float x) {
  float limit = fma(fabs(x), 0x1p-126f, 65504.0f);
  return fmin(fmax(x, -limit), limit);
}

// These three are good to a few parts in a million.
SF_INLINE float sf_exponential(float x) { return sf_exp2(x * M_LOG2E_F); }
SF_INLINE float sf_sigmoid(float x) { return sf_reciprocal(1 + sf_exp2(x * -M_LOG2E_F)); }
SF_INLINE float sf_erf(float x) {
  float square = fmin(x * x, 3.25f * 3.25f);
  float above = fma(fma(fma(0.00075234857f, square, 0.0432539f), square, 0.15411709f), square, 1.1283801f);
  float below = fma(fma(fma(0.009315519f, square, 0.09484294f), square, 0.4699491f), square, 1.0f);
  return sf_minimum(sf_maximum(x * (above * sf_reciprocal(below)), -1.0f), 1.0f);
}

#define SF_HALVES(f, n, m) SF_INLINE float##n f##n(float##n x) { return (float##n)(f##m(x.lo), f##m(x.hi)); }
#define SF_HALVES_OF_TWO(f, n, m) \
  SF_INLINE float##n f##n(float##n x, float##n y) { return (float##n)(f##m(x.lo, y.lo), f##m(x.hi, y.hi)); }
#define SF_ON_VECTORS(halves, f) halves(f, 2, ) halves(f, 4, 2) halves(f, 8, 4)
SF_ON_VECTORS(SF_HALVES, sf_saturate)
SF_ON_VECTORS(SF_HALVES, sf_exponential)
SF_ON_VECTORS(SF_HALVES, sf_sigmoid)
SF_ON_VECTORS(SF_HALVES, sf_erf)
SF_ON_VECTORS(SF_HALVES_OF_TWO, sf_maximum)
SF_ON_VECTORS(SF_HALVES_OF_TWO, sf_minimum)
