#include "text/bpe.hpp"

#include <fmt/format.h>

#include <cmath>
#include <queue>

#include "core/hash.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

uint64_t pair_key(TokenId left, TokenId right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32 | static_cast<uint32_t>(right);
}

}  // namespace

Bpe::Bpe(const Field& model)
    : fuse_unknown_(model["fuse_unk"].flag_or(false)),
      byte_fallback_(model["byte_fallback"].flag_or(false)),
      ignore_merges_(model["ignore_merges"].flag_or(false)) {
  if (const std::string type = model["type"].text_or("BPE"); type != "BPE") {
    model["type"].refuse(fmt::format("is {:?}, but only BPE is supported", type));
  }
  for (const char* const affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[affix].text_or("").empty()) model[affix].refuse("is not supported");
  }
  if (model["dropout"] && model["dropout"].number() != 0) model["dropout"].refuse("is not supported");

  const Field vocab = model["vocab"];
  if (!vocab.json().is_object()) vocab.refuse("must be an object");
  vocabulary_.reserve(vocab.json().size());
  for (const auto& [token, id] : vocab.json().items()) {
    const bool plain = id.is_number_unsigned() && id.get<uint64_t>() <= max_token_id;
    vocabulary_.emplace(token, plain ? id.get<int64_t>() : vocab[token].integer(0, max_token_id));
  }
  if (model["unk_token"]) unknown_ = find(model["unk_token"].text());
  model["scores"] && !model["merges"] ? merge_by_scores(model["scores"]) : read_merges(model["merges"]);
}

/// Any two tokens merge that spell a third, and the higher its score, the sooner.
void Bpe::merge_by_scores(const Field& scores) {
  const Json& list = scores.json();
  const auto is_score = [](const Json& score) { return score.is_number() && !std::isnan(score.get<double>()); };
  if (!list.is_array() || !std::ranges::all_of(list, is_score)) scores.refuse("must be a list of numbers");
  auto falling = list.get<std::vector<double>>();
  std::ranges::sort(falling, std::greater());
  constexpr size_t max_work = size_t{1} << 30;  // Each token is looked up in two halves at every byte.
  size_t work = 0;
  for (const auto& [token, id] : vocabulary_) {
    if (id >= std::ssize(falling)) scores.refuse("must have a number for each token");
    work += token.size() * token.size();
    if (work > max_work) scores.refuse("is for tokens that are far too long");
    const auto rank = std::ranges::lower_bound(falling, list[id].get<double>(), std::greater()) - falling.begin();
    for (size_t split = 1; split < token.size(); ++split) {
      const auto left = find(std::string_view(token).substr(0, split));
      const auto right = left ? find(std::string_view(token).substr(split)) : std::nullopt;
      if (left && right) merges_[pair_key(*left, *right)] = {static_cast<int32_t>(rank), id};
    }
  }
}

void Bpe::read_merges(const Field& merges) {
  if (!merges.json().is_array()) merges.refuse("must be a list");
  merges_.reserve(merges.json().size());
  int32_t rank = 0;
  for (const Json& merge : merges.json()) {
    std::string left;
    std::string right;
    if (merge.is_string()) {
      const auto& text = merge.get_ref<const std::string&>();
      left = text.substr(0, text.find(' '));
      right = text.substr(std::min(left.size() + 1, text.size()));
    } else if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
      left = merge[0].get<std::string>();
      right = merge[1].get<std::string>();
    }
    const auto left_id = find(left);
    const auto right_id = find(right);
    const auto result = find(left + right);
    if (!left_id || !right_id || !result) merges.refuse(fmt::format("has no pair of known tokens at index {}", rank));
    merges_[pair_key(*left_id, *right_id)] = {rank++, *result};
  }
}

std::optional<TokenId> Bpe::find(std::string_view token) const {
  const auto found = vocabulary_.find(token);
  return found == vocabulary_.end() ? std::nullopt : std::optional(found->second);
}

const Bpe::Merge* Bpe::find_merge(TokenId left, TokenId right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

std::vector<TokenId> Bpe::characters(std::string_view word) const {
  std::vector<TokenId> ids;
  bool after_unknown = false;
  while (!word.empty()) {
    const std::string_view character = word.substr(0, first_character(word).size);
    word.remove_prefix(character.size());
    const size_t before = ids.size();
    if (const auto id = find(character)) {
      ids.push_back(*id);
    } else if (byte_fallback_) {
      for (const char byte : character) {
        if (const auto part = find(fmt::format("<0x{:02X}>", static_cast<unsigned char>(byte)))) ids.push_back(*part);
      }
      if (ids.size() != before + character.size()) ids.resize(before);
    }
    const bool unknown = ids.size() == before;
    if (unknown && unknown_ && !(fuse_unknown_ && after_unknown)) ids.push_back(*unknown_);
    after_unknown = unknown;
  }
  return ids;
}

void Bpe::encode(std::string_view word, std::vector<TokenId>& tokens) const {
  if (const auto whole = ignore_merges_ ? find(word) : std::nullopt) return tokens.push_back(*whole);

  // A linked list of symbols. A merged symbol takes its left part's place, and the right part becomes `gone`.
  constexpr TokenId gone = -1;
  std::vector<TokenId> ids = characters(word);
  const int64_t size = std::ssize(ids);
  std::vector<int64_t> next(size);
  std::vector<int64_t> previous(size);
  using Candidate = std::pair<int32_t, int64_t>;  // rank, left symbol
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto merge_at = [&](int64_t left) {
    return left >= 0 && next[left] < size ? find_merge(ids[left], ids[next[left]]) : nullptr;
  };
  const auto offer = [&](int64_t left) {
    if (const Merge* const merge = merge_at(left)) candidates.emplace(merge->rank, left);
  };
  for (int64_t i = 0; i < size; ++i) {
    next[i] = i + 1;
    previous[i] = i - 1;
    offer(i);
  }
  while (!candidates.empty()) {
    const auto [rank, left] = candidates.top();
    candidates.pop();
    const Merge* const merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;
    ids[left] = merge->result;
    ids[next[left]] = gone;
    next[left] = next[next[left]];
    if (next[left] < size) previous[next[left]] = left;
    offer(previous[left]);
    offer(left);
  }
  for (int64_t i = 0; i < size; i = next[i]) tokens.push_back(ids[i]);
}

uint64_t Bpe::merges_digest() const {
  // A sum, as the map has no order.
  uint64_t sum = ignore_merges_ ? 1 : 0;
  for (const auto& [pair, merge] : merges_) sum += mix(pair, merge.rank);
  return sum;
}

}  // namespace kvpress::detail
