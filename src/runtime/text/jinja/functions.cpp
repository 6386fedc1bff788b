#include <ctime>

#include "text/jinja/builtins.hpp"
#include "text/jinja/format.hpp"

namespace kvpress::jinja {
namespace {

using detail::fail;

/// The one value that can change, and so carry something out of a loop.
class Namespace : public Object {
 public:
  Value attribute(Context&, const std::string& name) override {
    const auto found = attributes_.find(name);
    return found == attributes_.end() ? Value() : found->second;
  }

  void assign(const std::string& name, const Value& value) override {
    value.require_storable();
    attributes_[name] = value;
  }

 private:
  Variables attributes_;
};

Value make_dict(Context& context, const Arguments& arguments) {
  Value::Entries entries;
  for (const Value& source : arguments.positional) {
    for (const Value& pair : context.items_of(source.is_map() ? call_method(context, "items", source) : source)) {
      if (pair.list().size() != 2) fail("dict() needs pairs of a key and a value");
      entries.emplace_back(pair.list()[0], pair.list()[1]);
    }
  }
  entries.insert(entries.end(), arguments.named.begin(), arguments.named.end());
  for (const auto& entry : entries) context.charge(4 * item_cost + entry.first.weight());
  return entries;
}

Value make_namespace(Context& context, const Arguments& arguments) {
  const auto result = std::make_shared<Namespace>();
  const Value initial = make_dict(context, arguments);
  for (const auto& [name, value] : initial.entries()) result->assign(name.text(), value);
  return {result};
}

Value make_range(Context& context, const Arguments& arguments) {
  const auto [first, second, third] = arguments.bind("", "", "");
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = (has_start ? second : first).integer();
  const int64_t step = arguments.positional.size() > 2 ? third.integer() : 1;
  if (step == 0) fail("range() got a step of 0");
  const int64_t start = has_start ? first.integer() : 0;
  const int64_t count = std::max<int64_t>(0, (stop - start + step + (step > 0 ? -1 : 1)) / step);
  context.charge(item_cost * count);
  Value::List numbers;
  for (int64_t i = 0; i < count; ++i) numbers.emplace_back(start + i * step);
  return {std::move(numbers), Value::Flavor::range};
}

Value raise_exception(Context& context, const Arguments& arguments) {
  const auto [message] = arguments.bind("message");
  context.charge(message.weight());
  fail("the template refuses these messages: {:?}", to_text(message));
}

Value current_time(Context& context, const Arguments& arguments) {
  const std::string format = arguments.bind("format")[0].text();
  for (const char* const code : {"%f", "%z", "%Z"}) {  // Python gives these another meaning than C.
    if (format.find(code) != format.npos) fail("{} is not supported in strftime_now()", code);
  }
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 4096> text{};
  context.charge(std::ssize(text) + std::ssize(format));
  const size_t size = std::strftime(text.data(), text.size(), format.c_str(), &local);
  if (size == 0 && !format.empty()) fail("the format for strftime_now() is too long");
  return std::string(text.data(), size);
}

}  // namespace

Variables global_functions() {
  return {{"dict", make_function(make_dict)},
          {"namespace", make_function(make_namespace)},
          {"raise_exception", make_function(raise_exception)},
          {"range", make_function(make_range)},
          {"strftime_now", make_function(current_time)}};
}

}  // namespace kvpress::jinja
