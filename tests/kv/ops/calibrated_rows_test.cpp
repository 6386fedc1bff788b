#include <kvpress/ops/attention.hpp>

#include "ops/calibrated_rows.hpp"
#include "ops/calibration.hpp"

using namespace kvpress;
using namespace kvpress::ops;
using namespace kvpress::test::calibrated;
using kvpress::test::relative_error;

TEST_CASE("calibrated rows decode as their layout is documented") {
  for (const RowType type : calibrated_types) {
    for (const int64_t dim : awkward_dims) {
      const RowFormat format{type, dim};
      CAPTURE(format.bits(), dim);
      // Any codes, also in the padding.
      const at::Tensor rows = at::randint(256, {70, format.bytes()}, at::detail::createCPUGenerator(dim), at::kByte);
      rows.select(1, -1).bitwise_and_(0x83).bitwise_or_(0x3C);
      const at::Tensor expected = decoded_by_hand(rows, format);
      for_each_implementation([&] {
        CHECK(at::allclose(decode_rows(rows, format).to(at::kDouble), expected, 3e-7, 0));
        CHECK(at::allclose(decode_rows(rows[5], format).to(at::kDouble), expected[5], 3e-7, 0));
        CHECK(decode_rows(rows.narrow(0, 5, 1), format).equal(decode_rows(rows, format).narrow(0, 5, 1)));
        CHECK(decode_rows(rows.narrow(0, 5, 0), format).sizes() == at::IntArrayRef{0, dim});
      });
    }
  }
}

TEST_CASE("calibrated rows round normal data as Lloyd and Max predict, and without shrinking it") {
  const auto [type, distortion] =
      GENERATE(table<RowType, double>({{RowType::int4, 0.009497}, {RowType::int3, 0.03454}, {RowType::int2, 0.1175}}));
  const RowFormat format{type, 256};
  const at::Tensor vectors = seeded_normal({600, format.dim}, 1);
  const at::Tensor decoded = decoded_by_hand(encode_rows(vectors.to(test::device()), format).cpu(), format);
  // The best levels shrink a row by 1 − distortion, and the scale undoes that.
  const double ratio = std::pow(relative_error(decoded, vectors), 2) / (distortion / (1 - distortion));
  CHECK(std::abs(ratio - 1) < 0.04);
  CHECK(((decoded * vectors).sum(1) / vectors.square().sum(1) - 1).abs().max().item<double>() < 0x1p-8);
}

TEST_CASE("calibrated rows keep zeros, constants, any magnitude and outliers, and hide no NaN") {
  for (const RowType type : calibrated_types) {
    const RowFormat format{type, 80};
    CAPTURE(format.bits());
    const auto rounded = [&](const at::Tensor& row) {
      return decoded_by_hand(encode_rows(row.unsqueeze(0).to(test::device()), format).cpu(), format)[0];
    };
    const at::Tensor row = seeded_normal({format.dim}, 2);
    CHECK(rounded(0 * row).count_nonzero().item<int64_t>() == 0);
    CHECK(relative_error(rounded(at::full_like(row, -3)), at::full_like(row, -3)) < 0x1p-8);
    for (const double size : {0x1p-100, 0x1p100}) CHECK(rounded(row * size).equal(rounded(row) * size));
    if (type == RowType::int8) CHECK(relative_error(rounded(row), row) < 0.01);

    const at::Tensor wide = row.clone();
    wide[9] = 1e6;
    const RowFormat whole{type, 64};
    const at::Tensor spread = hadamard(wide.slice(0, 0, 64));
    CHECK(relative_error(hadamard(decode_rows(encode_rows(spread, whole), whole)), wide.slice(0, 0, 64)) < 0x1p-8);
    for (const float fault : {NAN, INFINITY, -INFINITY}) {
      wide[9] = fault;
      CHECK(rounded(wide).isnan().all().item<bool>());
    }
  }
}
