#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

namespace kvpress::detail {

/// Skips autograd's bookkeeping while it lives. Unlike c10::InferenceMode, it leaves tensors that callers can go on
/// using in any way.
using NoAutograd = at::AutoDispatchBelowADInplaceOrView;

}  // namespace kvpress::detail
