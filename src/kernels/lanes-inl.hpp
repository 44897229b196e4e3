// Loads and stores between buffers' element types and the lanes that we compute in. Highway
// includes this once for each target, hence its form of include guard.
#if defined(REGROUP_KERNELS_LANES_INL_HPP) == defined(HWY_TARGET_TOGGLE)
#ifdef REGROUP_KERNELS_LANES_INL_HPP
#undef REGROUP_KERNELS_LANES_INL_HPP
#else
#define REGROUP_KERNELS_LANES_INL_HPP
#endif

#include <cstdint>
#include <limits>

#include "regroup/buffer.hpp"
#include "src/kernels/highway_config.hpp"

#include <hwy/highway.h>

#if REGROUP_HAVE_VECTORS
HWY_BEFORE_NAMESPACE();
namespace regroup::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class D>
HWY_INLINE hn::Vec<D> canonical_nans(D d, hn::Vec<D> values) {
  const auto nan = hn::Set(d, std::numeric_limits<hn::TFromD<D>>::quiet_NaN());
  return hn::IfThenElse(hn::IsNaN(values), nan, values);
}

template <class D>
HWY_INLINE hn::Vec<D> load(D d, const hn::TFromD<D>* from) {
  return hn::LoadU(d, from);
}

template <class D>
HWY_INLINE hn::Vec<D> load(D d, const Float16* from) {
  const auto bits =
      hn::LoadU(hn::Rebind<std::uint16_t, D>(), reinterpret_cast<const std::uint16_t*>(from));
  return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), bits));
}

template <class D>
HWY_INLINE hn::Vec<D> load(D d, const BFloat16* from) {
  const auto bits =
      hn::LoadU(hn::Rebind<std::uint16_t, D>(), reinterpret_cast<const std::uint16_t*>(from));
  return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
}

template <class D>
HWY_INLINE void store(D d, hn::Vec<D> values, hn::TFromD<D>* to) {
  hn::StoreU(values, d, to);
}

/// NaNs must be canonical.
template <class D>
HWY_INLINE void store(D /*d*/, hn::Vec<D> values, Float16* to) {
  const hn::Rebind<std::uint16_t, D> d16;
  const auto halves = hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), values);
  hn::StoreU(hn::BitCast(d16, halves), d16, &to->bits);
}

/// NaNs must be canonical. Rounds by hand, since some versions of Highway truncate.
template <class D>
HWY_INLINE void store(D /*d*/, hn::Vec<D> values, BFloat16* to) {
  const hn::RebindToUnsigned<D> d32;
  const hn::Rebind<std::uint16_t, D> d16;
  const auto bits = hn::BitCast(d32, values);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(d32, 1));
  const auto upper = hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(d32, 0x7fff)), odd));
  hn::StoreU(hn::DemoteTo(d16, hn::BitCast(hn::RebindToSigned<D>(), upper)), d16, &to->bits);
}

}  // namespace regroup::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
