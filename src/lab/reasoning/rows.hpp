#pragma once

#include <kvpress/reasoning/files.hpp>

#include "data/records.hpp"
#include "store/ranks.hpp"

// Teachers' and students' rows as files hold them: ours, and those of other tools.
namespace kvpress::detail {

/// A row, with what its file says of the run that wrote it.
struct StoredRow : reasoning::Row {
  bool is_foreign = false;  ///< Another tool wrote it.
  Json number;              ///< Its `meta.row`, in any type
  Json settings = Json::object();
  Rank rank{.world_size = 0};  ///< Here and in the next, 0 if the row does not say.
  int64_t total_rows = 0;
  std::string source_digest;
  bool is_unverified = false;  ///< See upgrade.hpp for these two.
  bool earlier_quantizer = false;
};

bool is_students(const reasoning::Row& row);
/// By its meta, or else by its text. Empty if neither shows it.
std::optional<bool> had_think_tags(const reasoning::Row& row);

OrderedJson line_of(const reasoning::Row& row);
/// Its index is -1 if it has none. `file` and `mode` are as for choose_mode().
StoredRow read_row(Record record, const std::filesystem::path& file, const std::string& mode);
/// See read_traces().
std::vector<StoredRow> read_rows(std::span<const std::filesystem::path> files, const std::string& mode,
                                 const std::string& encoding);
/// A rank that had no rows leaves an empty file, which is no error among several `files`.
bool is_empty_among(const std::filesystem::path& file, size_t files);

/// Says how `rows`, which come from `files`, are less than their run was to write. Empty if nothing is known to be
/// missing.
std::string missing_rows(std::span<const StoredRow> rows, std::span<const std::filesystem::path> files);

}  // namespace kvpress::detail
