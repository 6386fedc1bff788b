#pragma once

#include "prompt/chat_prompt.hpp"

// What Pipeline::chat_request() and a Conversation share.
namespace kvpress::detail {

/// Throws if the model has none.
void require_chat_template(const Pipeline& pipeline);

/// `messages` after a system message with this text, unless it is empty.
std::vector<Message> with_system_message(std::vector<Message> messages, const std::string& system);

/// cut_chat() under `options`.
CutPrompt cut_for_session(const Chat& chat, const Pipeline& pipeline, const CompressOptions& options,
                          const Session& session);

/// Whether the newest message can be fed as history at once, as no press would spoil it for its own reply.
bool feeds_question_as_history(const Session& session);

/// In a cache that a limit or chunks bound, makes a span of all but the end of a long newest message.
/// `session` has yet to be fed `protected_tokens` before it.
void bound_question(CutPrompt& prompt, const Session& session, int64_t protected_tokens,
                    const CompressOptions& options);

/// For the reply to `prompt`, whose history `session` has yet to be fed.
GenerationRequest reply_request(const Pipeline& pipeline, Session session, CutPrompt prompt,
                                const CompressOptions& compress, const GenerateOptions& generate);

}  // namespace kvpress::detail
