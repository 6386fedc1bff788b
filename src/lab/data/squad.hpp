#pragma once

#include <optional>
#include <span>

#include "data/records.hpp"

// Questions about the paragraphs of articles, as SQuAD (https://arxiv.org/abs/1606.05250) and its kin store them.
namespace kvpress::detail {

struct SquadParagraph {
  std::string text;
  std::vector<Record> questions;  ///< Each with its `question` and `answers`
};

using SquadArticle = std::vector<SquadParagraph>;

/// Whether each is one question with its paragraph, as Hugging Face stores them.
bool are_squad_rows(std::span<const Record> records);

/// Reads the nested form of versions 1.1 and 2.0, and Hugging Face's rows, of which those with one `title` are one
/// article. Gives nothing if the records of `file` are in neither form.
std::optional<std::vector<SquadArticle>> squad_articles(std::span<const Record> records, const std::string& file);

/// Whether version 2.0 marks the question as having no answer in its paragraph, or it has none.
bool is_unanswerable(const Record& question);

}  // namespace kvpress::detail
