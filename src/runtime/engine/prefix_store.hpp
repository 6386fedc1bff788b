#pragma once

#include <kvpress/engine/detail/byte_ledger.hpp>
#include <kvpress/engine/generation.hpp>
#include <list>
#include <map>

#include "engine/prefix_folder.hpp"

namespace kvpress::detail {

/// Keeps sessions as they were at the ends of spans, for later requests that start with the same spans.
///
/// A compressed cache cannot be cut back, and what survives depends on where compression fell. So a prefix is whole
/// spans, and it is found only under the settings that made it: a hit then gives the very bits that a miss would.
class PrefixStore {
 public:
  /// All that decides a session's contents besides its spans. A store serves one model.
  using Settings = std::string;
  static Settings settings_of(const Session& session, const GenerationRequest& request, int64_t chunk);

  /// What is dropped goes to `folder`.
  explicit PrefixStore(std::optional<PrefixFolder> folder) : folder_(std::move(folder)) {}

  struct Hit {
    Session session;  ///< A fork
    size_t spans;
  };

  /// The longest prefix of `spans` in memory, if it has more than `least_spans`.
  std::optional<Hit> find(const Settings& settings, std::span<const ContextSpan> spans, size_t least_spans);
  /// `session` has just been fed `spans`.
  void add(const Settings& settings, std::span<const ContextSpan> spans, const Session& session);
  /// Drops prefixes until they take at most `bytes` beyond what `in_use` has: first the old states of chats that have
  /// gone on, and then the least recently used.
  void trim(int64_t bytes, const ByteLedger& in_use = {});

  /// Writes all prefixes to the folder.
  void save_all();

  int64_t bytes() const { return ledger_.bytes(); }
  int64_t bytes_beyond(const ByteLedger& in_use) const { return ledger_.bytes_beyond(in_use); }
  std::optional<PrefixFolder>& folder() { return folder_; }

 private:
  struct Prefix;
  /// Whole spans are compared, so no two can be mistaken for each other.
  struct SpanOrder {
    bool operator()(const ContextSpan& a, const ContextSpan& b) const {
      return std::tie(a.protect, a.opening_tokens, a.tokens) < std::tie(b.protect, b.opening_tokens, b.tokens);
    }
  };
  using Children = std::map<ContextSpan, std::list<Prefix>::iterator, SpanOrder>;

  struct Prefix {
    std::optional<Session> session;  ///< None if it only leads to a longer prefix
    std::vector<SharedBlock> blocks;
    Children children;
    const Settings* settings = nullptr;
    Prefix* parent = nullptr;
    Children* siblings = nullptr;
    Children::iterator place;
    bool is_within_file = false;  ///< A longer prefix has been saved.
    bool is_copied = false;       ///< A longer prefix has joined some of its parts, and so holds a copy of them.
    bool is_wanted = false;       ///< A request has ended here though it had been extended, as with a document.
    int64_t extensions = 0;       ///< The children that it has ever had

    bool only_leads_on() const { return extensions == 1 && !is_wanted; }
  };

  /// The stored prefixes of `spans`, from the shortest.
  std::vector<std::list<Prefix>::iterator> path(const Settings& settings, std::span<const ContextSpan> spans);
  void mark_used(std::span<const std::list<Prefix>::iterator> path);
  void save(const Prefix& prefix);
  void drop_session(Prefix& prefix);
  void drop_oldest();

  std::optional<PrefixFolder> folder_;
  std::map<Settings, Children> roots_;
  /// From the least recently used. A prefix counts as used after those that extend it, so the first is always a leaf.
  std::list<Prefix> prefixes_;
  ByteLedger ledger_;
};

}  // namespace kvpress::detail
