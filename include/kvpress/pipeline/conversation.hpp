#pragma once

#include <kvpress/pipeline/pipeline.hpp>

namespace kvpress {

namespace detail {
class Transcript;
}

/// A chat over many turns whose history is compressed as it grows. Each turn feeds only what is new.
///
/// A ratio applies to each message and document once, and a budget bounds them all together. A system message is
/// protected, and a reply sees its own question uncompressed: in a cache that a limit or chunks bound, at most the last
/// 256 tokens of it.
class Conversation {
 public:
  /// `opening` may hold a system message, and earlier turns. A press that needs_whole_context() must have a ratio.
  Conversation(const Pipeline& pipeline, const AnyPress& press, const CompressOptions& options = {},
               std::vector<Message> opening = {});
  Conversation(Conversation&&) noexcept;
  Conversation& operator=(Conversation&&) noexcept;
  ~Conversation();

  /// The first message goes on from the documents of `context`, which stays as it is and shares its cache. The press,
  /// the session options and the system prompt are the context's.
  static Conversation from_context(Pipeline pipeline, const Context& context, CompressOptions options = {});
  /// Resumes what save() wrote, or starts from what Context::save() wrote. The press must be a built-in one, or come
  /// from `make_press`. A cache limit is not saved, so `options` may give one.
  static Conversation load(Pipeline pipeline, const std::filesystem::path& file, CompressOptions options = {},
                           const std::function<AnyPress(const std::string& spec)>& make_press = {});
  void save(const std::filesystem::path& file) const;

  /// If this throws, nothing changes. A reply that is cancelled stays in the chat as far as it got; a turn that is
  /// cancelled while the history is fed leaves no trace.
  Answer say(std::string_view text, const AnswerOptions& options = {});
  /// Puts documents at the start of the user's next message. If this throws, nothing changes.
  void add_documents(const std::vector<Document>& documents);

  /// Without the text of documents, nor the system prompt of a context that has some.
  const std::vector<Message>& messages() const;
  /// The history up to the user's last message.
  const Session& session() const { return session_; }

 private:
  Conversation(Pipeline pipeline, CompressOptions options, detail::Transcript transcript, Session session);

  Pipeline pipeline_;
  CompressOptions options_;
  std::unique_ptr<detail::Transcript> transcript_;
  Session session_;
};

}  // namespace kvpress
