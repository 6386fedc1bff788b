#include "data/squad.hpp"

#include <map>

#include "core/fail.hpp"
#include "data/layouts.hpp"
#include "data/literals.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// The objects in `parent`'s list `name`. Each is placed as "`within`, `noun` 3".
std::vector<Record> members_of(const Record& parent, std::string_view name, const std::string& within,
                               std::string_view noun) {
  const Field list = parent.find({name});
  if (!list.is_list()) list.refuse(list ? "must be a list" : "is missing");
  std::vector<Record> members;
  for (const Json& item : list.json()) {
    members.push_back({item, fmt::format("{}, {} {}", within, noun, members.size() + 1)});
    if (!item.is_object()) fail("{}: expected an object, but found {}", members.back().place, item.type_name());
  }
  return members;
}

bool is_nested_article(const Record& record) { return record.find({"paragraphs"}) && !record.find({"context"}); }

/// Whether it is a whole file's object, with everything under `data`.
bool is_data_set(const Record& record) { return record.find({"data"}).is_list() && !record.find({"context", "input"}); }

SquadArticle nested_article(const Record& record) {
  SquadArticle article;
  for (const Record& paragraph : members_of(record, "paragraphs", record.place, "paragraph"))
    article.push_back({paragraph.text({"context"}), members_of(paragraph, "qas", paragraph.place, "question")});
  return article;
}

/// A table holds them as text.
Json written_answers(const Record& record) {
  const Field field = record.find({"answers"});
  if (field.is_text()) return parse_literal(trim(field.text())).value_or(Json());
  return field ? field.json() : Json();
}

bool has_answers_with_text(const Record& record) {
  const Json answers = written_answers(record);
  return answers.contains("text") || (answers.is_array() && !answers.empty() && answers.front().contains("text"));
}

/// A row without a title has its paragraph for an article.
std::vector<SquadArticle> articles_of_rows(std::span<const Record> rows) {
  std::vector<SquadArticle> articles;
  std::map<std::string, size_t> article_by_name;
  std::map<std::pair<size_t, std::string>, size_t> paragraph_by_text;
  for (const Record& row : rows) {
    const std::string text = row.text({"context"});
    const std::string name = row.find({"title"}) ? as_text(row.find({"title"}).json()) : text;
    const size_t index = article_by_name.try_emplace(name, articles.size()).first->second;
    if (index == articles.size()) articles.emplace_back();
    SquadArticle& article = articles[index];
    const size_t paragraph = paragraph_by_text.try_emplace({index, text}, article.size()).first->second;
    if (paragraph == article.size()) article.push_back({text, {}});
    article[paragraph].questions.push_back(row);
  }
  return articles;
}

}  // namespace

bool are_squad_rows(std::span<const Record> records) {
  const auto fits = [](const Record& record) {
    return record.find({"question"}) && !record.find({"answer", "options", "choices"}) &&
           (has_answers_with_text(record) || is_unanswerable(record));
  };
  return std::ranges::all_of(records, fits) && std::ranges::any_of(records, has_answers_with_text);
}

std::optional<std::vector<SquadArticle>> squad_articles(std::span<const Record> records, const std::string& file) {
  std::vector<Record> unwrapped;
  if (std::ranges::all_of(records, is_data_set)) {
    for (const Record& whole : records) {
      const std::string& within = records.size() == 1 ? file : whole.place;
      std::ranges::move(members_of(whole, "data", within, "entry"), std::back_inserter(unwrapped));
    }
    if (unwrapped.empty()) fail("{}: data is an empty list", file);
    records = unwrapped;
  }
  if (are_squad_rows(records)) return articles_of_rows(records);
  if (unwrapped.empty() && std::ranges::none_of(records, is_nested_article)) return std::nullopt;
  std::vector<SquadArticle> articles;
  std::ranges::transform(records, std::back_inserter(articles), nested_article);
  return articles;
}

bool is_unanswerable(const Record& question) {
  const Field mark = question.find({"is_impossible"});
  if (mark && fold_text(as_text(mark.json())) == "true") return true;
  const Json answers = plain_answers(question);
  const auto is_blank = [](const Json& answer) { return trim(as_text(answer)).empty(); };
  return answers.is_array() && std::ranges::all_of(answers, is_blank);
}

}  // namespace kvpress::detail
