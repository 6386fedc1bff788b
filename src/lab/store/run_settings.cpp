#include "store/run_settings.hpp"

#include <fmt/ranges.h>

namespace kvpress::detail {
namespace {

bool is_unset(const Json& value) {
  return value.empty() || value == false || (value.is_string() && value.get_ref<const std::string&>().empty());
}

Json without_places(Json settings, bool has_digests) {
  // Rows and samples are compared one by one, with their modes.
  for (const char* const key : {"data", "encoding", "mode", "plugins", "digests"}) settings.erase(key);
  settings.erase("allow_control_tokens");  // It only spells control_tokens_as_text as the flag that repeats the run.
  if (has_digests) {
    for (const char* const key : {"model", "chat_template"}) settings.erase(key);
  }
  return settings;
}

std::string first_differing_flag(const Json& stored, const Json& wanted) {
  Json both = stored;
  both.update(wanted);
  for (const auto& entry : both.items()) {
    const Json was = stored.value(entry.key(), Json());
    const Json is = wanted.value(entry.key(), Json());
    if (was != is && !(is_unset(was) && is_unset(is))) return was_and_is(entry.key(), stored, wanted);
  }
  return "";
}

}  // namespace

std::string was_and_is(const std::string& key, const Json& stored, const Json& wanted) {
  return fmt::format("{} was {}, and is now {}", key, stored.value(key, Json()).dump(),
                     wanted.value(key, Json()).dump());
}

Json deciding_flags(const Json& settings) {
  const Json all = without_places(settings, settings.contains("digests"));
  Json flags = Json::object();
  for (const auto& entry : all.items()) {
    if (!is_unset(entry.value())) flags[entry.key()] = entry.value();
  }
  return flags;
}

std::string changed_digests(const Json& stored, const Json& wanted) {
  std::vector<std::string> changed;
  for (const auto& entry : wanted.items()) {
    if (stored.contains(entry.key()) && stored.at(entry.key()) != entry.value()) changed.push_back(entry.key());
  }
  return changed.empty() ? "" : fmt::format("the {} changed", fmt::join(changed, " and the "));
}

std::string replaced_asset(const Json& stored, const Json& wanted) {
  const auto only_in = [](const Json& one, const Json& other) {
    for (const auto& entry : one.items()) {
      if (entry.key().starts_with("asset ") && !other.contains(entry.key())) return entry.key();
    }
    return std::string();
  };
  const std::string was = only_in(stored, wanted);
  const std::string is = only_in(wanted, stored);
  return was.empty() || is.empty() ? "" : fmt::format("the press read the {}, and now reads the {}", was, is);
}

std::string settings_difference(const Json& stored, const Json& wanted) {
  if (stored.empty()) return "it has no settings";
  const bool has_digests = stored.contains("digests");
  std::string flag = first_differing_flag(without_places(stored, has_digests), without_places(wanted, has_digests));
  const Json::json_pointer protection("/digests/protection");
  if (flag.empty() && wanted.contains(protection) && !stored.contains(protection))
    return "an earlier kvpress let the press score the protected prompt too";
  const Json::json_pointer revision("/digests/press's revision");
  if (flag.empty() && wanted.contains(revision) && !stored.contains(revision))
    return "its press kept other entries in an earlier kvpress";
  if (!flag.empty() || !has_digests) return flag;
  std::string contents = changed_digests(stored.at("digests"), wanted.at("digests"));
  if (contents.empty()) contents = replaced_asset(stored.at("digests"), wanted.at("digests"));
  if (!contents.empty() && stored.value("model", Json()) != wanted.value("model", Json()))
    return fmt::format("{}; {}", was_and_is("model", stored, wanted), contents);
  return contents;
}

std::string unverified_warning(const std::filesystem::path& results) {
  return results.string() +
         " has unverified results, which are kept. An earlier kvpress stored them without all digests, or a Python "
         "scorer's inputs could not be digested, so a change to what they depend on cannot be noticed";
}

}  // namespace kvpress::detail
