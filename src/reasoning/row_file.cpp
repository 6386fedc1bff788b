#include <kvpress/reasoning/files.hpp>

#include "reasoning/lesson_file.hpp"

namespace kvpress::reasoning {

struct RowFile::Parts {
  detail::LessonFile file;
  std::vector<Row> pending;
};

RowFile::RowFile(const std::filesystem::path& out, const Rank& rank, const std::string& settings,
                 std::span<const Row> rows)
    : parts_(new Parts{.file = {out, rank, std::vector(1, detail::parse_json(settings, "the settings")), rows}}) {
  for (const detail::Lesson& lesson : parts_->file.pending()) parts_->pending.push_back(*lesson.row);
}

RowFile::~RowFile() = default;

const std::filesystem::path& RowFile::path() const { return parts_->file.path(); }
const std::vector<Row>& RowFile::pending() const { return parts_->pending; }
void RowFile::write(const Row& row) { parts_->file.write(0, row); }

}  // namespace kvpress::reasoning
