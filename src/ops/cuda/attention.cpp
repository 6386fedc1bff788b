// From caches to the table that the attention kernel follows.
#include "attention_table.hpp"
#include "ops/cuda/fronts.hpp"
#include "ops/levels.hpp"
#include "ops/parts.hpp"

namespace kvpress::ops::cuda {
namespace {

launcher::Coding coding_of(RowFormat format) { return {static_cast<uint8_t>(format.type), format.calibrated}; }

/// A part's addresses, which are looked up once for all its heads.
class PartPlanes {
 public:
  explicit PartPlanes(const CachedHeads& part)
      : heads_(part.heads),
        key_format_(part.format),
        value_format_(format_of_values(part)),
        keys_(bytes(part.keys)),
        values_(bytes(part.values)),
        positions_(part.positions.data_ptr<int32_t>()),
        bias_(part.bias.defined() ? part.bias.const_data_ptr<float>() : nullptr),
        calibration_(part.calibration.defined() ? items_in<uint16_t>(part.calibration) : nullptr) {}

  Segment head(int64_t index) const { return heads_[index]; }
  const int32_t* position_at(int64_t row) const { return positions_ + row; }

  launcher::Run run(int64_t head, Segment rows, const int32_t* query_position) const {
    return {.keys = keys_ + rows.offset * key_format_.bytes(),
            .values = values_ + rows.offset * value_format_.bytes(),
            .positions = positions_ + rows.offset,
            .query_position = query_position,
            .bias = bias_ != nullptr ? bias_ + rows.offset : nullptr,
            .calibration = calibration_ != nullptr ? calibration_ + head * calibration_rows * key_format_.dim : nullptr,
            .length = static_cast<int32_t>(rows.length),
            .key_coding = coding_of(key_format_),
            .value_coding = coding_of(value_format_)};
  }

  launcher::FreshRow fresh_row(int64_t row, int64_t position) const {
    return {.key = keys_ + row * key_format_.bytes(),
            .value = values_ + row * value_format_.bytes(),
            .position_cell = positions_ + row,
            .position = static_cast<int32_t>(position),
            .type = key_format_.type};
  }

 private:
  Heads heads_;
  RowFormat key_format_;
  RowFormat value_format_;
  std::byte* keys_;
  std::byte* values_;
  int32_t* positions_;
  const float* bias_;
  const uint16_t* calibration_;
};

/// A sequence's parts, as the tokens of one call see them.
class SeenParts {
 public:
  SeenParts(const CachedHeads& open, std::span<const CachedHeads> sealed, int64_t sliding_window)
      : open_(open), sealed_(sealed.begin(), sealed.end()), sliding_window_(sliding_window) {}

  const PartPlanes& open() const { return open_; }

  /// For the token whose entry is the head's `own_row` in the open part.
  void add_reader(launcher::AttentionTables& tables, int64_t head, int64_t own_row) const {
    const auto add = [&](const PartPlanes& part, Segment rows) {
      // Positions rise, so a window holds no more entries than its length.
      const int64_t length = sliding_window_ > 0 ? std::min(rows.length, sliding_window_) : rows.length;
      if (length > 0) tables.add(part.run(head, {rows.end() - length, length}, open_.position_at(own_row)));
    };
    for (const PartPlanes& part : sealed_) add(part, part.head(head));
    add(open_, {open_.head(head).offset, own_row + 1 - open_.head(head).offset});
    tables.end_reader();
  }

 private:
  PartPlanes open_;
  c10::SmallVector<PartPlanes, 8> sealed_;
  int64_t sliding_window_;
};

/// All but where the table and the states lie, and which readers it is for.
launcher::AttentionJob attention_job(const at::Tensor& queries, int64_t heads, double scale, const at::Tensor& output) {
  return {.heads = heads,
          .group = queries.size(1) / heads,
          .dim = queries.size(2),
          .queries = vectors(queries),
          .output = vectors(output),
          .scale = static_cast<float>(scale)};
}

class DeviceTable final : public DecodeTable {
 public:
  void start(const Shape& shape) override {
    const c10::DeviceGuard guard(shape.device);
    shape_ = shape;
    tables_.start(shape.layers, shape.group, shape.dim);
  }

  void add_layer(std::span<const DecodingSequence> sequences, int64_t sliding_window) override {
    for (const DecodingSequence& sequence : sequences) add_sequence(sequence, sliding_window);
    tables_.end_layer(sliding_window);
  }

  bool upload() override {
    const Scope scope(shape_.device);
    const auto make_room = [&](at::Tensor& buffer, int64_t size, at::ScalarType type) {
      if (buffer.defined() && buffer.device() == scope.device && buffer.size(0) >= size) return false;
      buffer = scope.empty({2 * size}, type);  // Tables grow as parts are sealed.
      return true;
    };
    const bool table_moved = make_room(table_, std::ssize(tables_.bytes()), at::kByte);
    const bool states_moved = make_room(states_, tables_.workspace_floats(), at::kFloat);
    scope.copy(tables_.bytes(), table_);
    return table_moved || states_moved;
  }

  void append(int64_t layer, const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
              const detail::HeadTransform& transform) const override {
    const Scope scope(shape_.device);
    launcher::HeadsJob job = heads_job(queries, keys, transform);
    job.values = vectors(values);
    job.table = items_in<launcher::AttentionTable>(table_) + layer;
    launcher::prepare_heads(job, scope.stream);
  }

  void attend(int64_t layer, const at::Tensor& queries, double scale, const at::Tensor& output) const override {
    const Scope scope(shape_.device);
    launcher::AttentionJob job = attention_job(queries, shape_.heads, scale, output);
    job.table = items_in<launcher::AttentionTable>(table_) + layer;
    job.readers = queries.size(0) * shape_.heads;
    job.states = states_.data_ptr<float>();
    launcher::attention(job, scope.stream);
  }

 private:
  void add_sequence(const DecodingSequence& sequence, int64_t sliding_window) {
    const SeenParts parts(sequence.tail, sequence.sealed, sliding_window);
    c10::SmallVector<float*, 8> cells(sequence.columns.size());
    for (int64_t head = 0; head < shape_.heads; ++head) {
      const int64_t row = parts.open().head(head).end();
      for (size_t i = 0; i < cells.size(); ++i) cells[i] = sequence.columns[i].data_ptr<float>() + row;
      tables_.add(parts.open().fresh_row(row, sequence.position), {cells.data(), cells.size()});
      parts.add_reader(tables_, head, row);
    }
  }

  Shape shape_;
  launcher::AttentionTables tables_;
  at::Tensor table_;
  at::Tensor states_;
};

}  // namespace

std::unique_ptr<DecodeTable> make_decode_table() { return std::make_unique<DeviceTable>(); }

at::Tensor attend(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                  const AttentionOptions& options) {
  const Scope scope(queries);
  at::Tensor output = scope.empty(queries.sizes(), queries.scalar_type());
  launcher::AttentionJob job = attention_job(queries, std::ssize(sequences[0].cache.heads), options.scale, output);
  launcher::AttentionTables tables;
  tables.start(1, job.group, job.dim);
  const auto launch_readers = [&] {
    job.readers = tables.readers();
    tables.end_layer(options.sliding_window);
    const at::Tensor table = scope.empty({std::ssize(tables.bytes())}, at::kByte);
    const at::Tensor states = scope.empty({tables.workspace_floats()}, at::kFloat);
    scope.copy(tables.bytes(), table);
    job.table = items_in<launcher::AttentionTable>(table);
    job.states = states.data_ptr<float>();
    launcher::attention(job, scope.stream);
    job.first_reader += job.readers;
    tables.start(1, job.group, job.dim);
  };
  for (const AttentionSequence& sequence : sequences) {
    const SeenParts parts(sequence.cache, sequence.sealed, options.sliding_window);
    for (int64_t from_end = sequence.tokens; from_end > 0; --from_end) {
      if (tables.is_full()) launch_readers();
      for (int64_t head = 0; head < job.heads; ++head)
        parts.add_reader(tables, head, parts.open().head(head).end() - from_end);
    }
  }
  launch_readers();
  return output;
}

}  // namespace kvpress::ops::cuda
