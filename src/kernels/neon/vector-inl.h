constexpr int kLanes = 4;
constexpr Tile kFloatTile{5, 4};

using Floats = float32x4_t;
using Ints = int32x4_t;
using Words = uint32x4_t;

TIGHTKV_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
TIGHTKV_INLINE Floats to_floats(Ints x) { return vcvtq_f32_s32(x); }
TIGHTKV_INLINE Ints round_to_ints(Floats x) { return vcvtnq_s32_f32(x); }
TIGHTKV_INLINE bool any_greater(Floats a, Floats b) { return vmaxvq_u32(vcgtq_f32(a, b)) != 0; }

TIGHTKV_INLINE uint16x4_t load_four_shorts(const void* from) {
  return vreinterpret_u16_u8(vld1_u8(static_cast<const std::uint8_t*>(from)));
}

TIGHTKV_INLINE void store_four_shorts(void* to, uint16x4_t x) {
  vst1_u8(static_cast<std::uint8_t*>(to), vreinterpret_u8_u16(x));
}

TIGHTKV_INLINE Floats load_halves(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(load_four_shorts(from)));
}

TIGHTKV_INLINE void store_halves(void* to, Floats x) {
  store_four_shorts(to, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

TIGHTKV_INLINE Words load_shorts(const void* from) { return vmovl_u16(load_four_shorts(from)); }
TIGHTKV_INLINE void store_shorts(void* to, Words x) { store_four_shorts(to, vmovn_u32(x)); }

TIGHTKV_INLINE Ints load_bytes(const void* from) {
  std::uint32_t bytes = 0;
  std::memcpy(&bytes, from, sizeof bytes);
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(bytes)))));
}

TIGHTKV_INLINE void store_bytes(void* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(x);
  const std::uint32_t bytes =
      vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
  std::memcpy(to, &bytes, sizeof bytes);
}

TIGHTKV_INLINE Words pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const int16x8_t low = vuzp1q_s16(vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b));
  const int16x8_t high = vuzp1q_s16(vreinterpretq_s16_s32(c), vreinterpretq_s16_s32(d));
  return vreinterpretq_u32_s8(vuzp1q_s8(vreinterpretq_s8_s16(low), vreinterpretq_s8_s16(high)));
}

#include "kernels/generic/vector-inl.h"
