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

  /// How much of some spans has been fed.
  struct Extent {
    size_t spans = 0;
    int64_t further_tokens = 0;  ///< Of the next span, in whole chunks

    auto operator<=>(const Extent&) const = default;
  };

  struct Hit {
    Session session;  ///< A fork
    Extent fed;
  };

  /// The longest prefix of `spans` in memory, if it goes beyond `least`.
  std::optional<Hit> find(const Settings& settings, std::span<const ContextSpan> spans, Extent least);
  /// `session` has just been fed `spans`, but for the last `unfed_tokens`.
  void add(const Settings& settings, std::span<const ContextSpan> spans, const Session& session,
           int64_t unfed_tokens = 0);
  /// A request for an answer has come as far as `spans`. Until one goes further, a longer prefix may be a mere guess.
  void note_asked(const Settings& settings, std::span<const ContextSpan> spans);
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
    int64_t unfed_tokens = 0;        ///< Of its last span, which the session is in the middle of
    std::vector<SharedBlock> blocks;
    Children children;
    const Settings* settings = nullptr;
    Prefix* parent = nullptr;
    Children* siblings = nullptr;
    Children::iterator place;
    bool is_within_file = false;  ///< A longer prefix has been saved.
    bool is_copied = false;       ///< A longer prefix has joined some of its parts, and so holds a copy of them.
    bool is_wanted = false;       ///< A request has ended here though it had been extended, as with a document.
    bool is_asked = false;        ///< The latest request for an answer on its path got this far.
    int64_t extensions = 0;       ///< The children that it has ever had

    bool only_leads_on() const { return extensions == 1 && !is_wanted && !is_asked; }
  };

  /// The stored prefixes of `spans`, from the shortest.
  std::vector<std::list<Prefix>::iterator> path(const Settings& settings, std::span<const ContextSpan> spans);
  void mark_used(std::span<const std::list<Prefix>::iterator> path);
  void save(const Prefix& prefix);
  void drop_session(Prefix& prefix);
  void drop_waiting_turns(Prefix& newest);
  void drop_oldest();

  std::optional<PrefixFolder> folder_;
  std::map<Settings, Children> roots_;
  /// From the least recently used. A prefix counts as used after those that extend it, so the first is always a leaf.
  std::list<Prefix> prefixes_;
  ByteLedger ledger_;
};

}  // namespace kvpress::detail
