// From caches to the runs and tables that the kernels of attention follow.
#include "attention_table.hpp"
#include "ops/cuda/fronts.hpp"
#include "ops/levels.hpp"
#include "ops/parts.hpp"

namespace kvpress::ops::cuda {
namespace {

launcher::RowTypeByte type_byte(RowFormat format) { return static_cast<launcher::RowTypeByte>(format.type); }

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

  launcher::Run run(int64_t head, Segment rows, int32_t first_tile) const {
    return {.keys = keys_ + rows.offset * key_format_.bytes(),
            .values = values_ + rows.offset * value_format_.bytes(),
            .positions = positions_ + rows.offset,
            .bias = bias_ != nullptr ? bias_ + rows.offset : nullptr,
            .calibration = calibration_ != nullptr ? calibration_ + head * calibration_rows * key_format_.dim : nullptr,
            .length = static_cast<int32_t>(rows.length),
            .key_type = type_byte(key_format_),
            .value_type = type_byte(value_format_),
            .first_tile = first_tile};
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

/// For the token whose entry is the head's `own_row` in the open part.
launcher::Reader reader_of(const PartPlanes& open, const PartList& sealed, int64_t head, int64_t own_row,
                           int64_t sliding_window) {
  const PartList::Head earlier = sealed.heads.empty() ? PartList::Head() : sealed.heads[head];
  const int64_t entries = own_row + 1 - open.head(head).offset;
  // Positions rise, so a window holds no more entries than its length.
  const int64_t length = sliding_window > 0 ? std::min(entries, sliding_window) : entries;
  return {.open = open.run(head, {own_row + 1 - length, length}, earlier.tiles),
          .sealed = earlier.runs > 0 ? items_in<launcher::Run>(sealed.runs) + earlier.first_run : nullptr,
          .sealed_runs = earlier.runs};
}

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
      buffer = scope.empty({2 * size}, type);  // Tables grow with the batch.
      return true;
    };
    const bool table_moved = make_room(table_, std::ssize(tables_.bytes()), at::kByte);
    const bool states_moved = make_room(states_, tables_.workspace_floats(), at::kFloat);
    Scope::copy(tables_.bytes(), table_);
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
    const PartPlanes tail(sequence.tail);
    c10::SmallVector<float*, 8> cells(sequence.columns.size());
    for (int64_t head = 0; head < shape_.heads; ++head) {
      const int64_t row = tail.head(head).end();
      for (size_t i = 0; i < cells.size(); ++i) cells[i] = sequence.columns[i].data_ptr<float>() + row;
      tables_.add(tail.fresh_row(row, sequence.position), {cells.data(), cells.size()});
      tables_.add(reader_of(tail, *sequence.sealed, head, row, sliding_window));
    }
  }

  Shape shape_;
  launcher::AttentionTables tables_;
  at::Tensor table_;
  at::Tensor states_;
};

}  // namespace

std::unique_ptr<DecodeTable> make_decode_table() { return std::make_unique<DeviceTable>(); }

PartList list_parts(std::span<const CachedHeads> sealed) {
  if (sealed.empty()) return {};
  const std::vector<PartPlanes> parts(sealed.begin(), sealed.end());
  std::vector<PartList::Head> heads(sealed[0].heads.size());
  std::vector<launcher::Run> runs;
  for (int64_t h = 0; h < std::ssize(heads); ++h) {
    heads[h].first_run = static_cast<int32_t>(runs.size());
    for (const PartPlanes& part : parts) {
      if (part.head(h).length == 0) continue;
      heads[h].tiles = runs.emplace_back(part.run(h, part.head(h), heads[h].tiles)).end_tile();
      ++heads[h].runs;
    }
  }
  return {Scope(sealed[0].keys).upload(runs), std::move(heads)};
}

void launch_unpacking(std::span<const HeadRows> heads, const UnpackedRows& target) {
  const Scope scope(target.keys);
  std::vector<launcher::PlacedRun> runs;
  int32_t tiles = 0;
  for (int64_t first_row = 0; const auto& [part, head, rows] : heads) {
    runs.push_back({PartPlanes(*part).run(head, rows, tiles), first_row});
    tiles = runs.back().run.end_tile();
    first_row += rows.length;
  }
  const at::Tensor runs_there = scope.upload(runs);
  launcher::unpack_runs({.runs = items_in<launcher::PlacedRun>(runs_there),
                         .run_count = std::ssize(runs),
                         .tiles = tiles,
                         .dim = heads[0].part->format.dim,
                         .keys = matrix(target.keys),
                         .values = matrix(target.values),
                         .bias_factor = target.bias_factor},
                        scope.stream);
}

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
    Scope::copy(tables.bytes(), table);
    job.table = items_in<launcher::AttentionTable>(table);
    job.states = states.data_ptr<float>();
    launcher::attention(job, scope.stream);
    job.first_reader += job.readers;
    tables.start(1, job.group, job.dim);
  };
  std::vector<PartList> lists;  // Until the last launch
  std::span<const CachedHeads> listed;
  for (const AttentionSequence& sequence : sequences) {
    if (lists.empty() || !std::ranges::equal(sequence.sealed, listed, is_same_part))
      lists.push_back(list_parts(sequence.sealed));
    listed = sequence.sealed;
    const PartPlanes open(sequence.cache);
    for (int64_t from_end = sequence.tokens; from_end > 0; --from_end) {
      if (tables.is_full()) launch_readers();
      for (int64_t head = 0; head < job.heads; ++head)
        tables.add(reader_of(open, lists.back(), head, open.head(head).end() - from_end, options.sliding_window));
    }
  }
  launch_readers();
  return output;
}

}  // namespace kvpress::ops::cuda
