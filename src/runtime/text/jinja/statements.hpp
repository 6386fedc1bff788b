#pragma once

#include "text/jinja/context.hpp"

// The statements that have state while they run.
namespace kvpress::jinja {

enum class Flow { next, leave_loop, next_round };
using Statement = std::function<Flow(Context&)>;

/// What `for` or `set` assigns to: a name, a namespace's attribute, or several targets that unpack a value.
struct Target {
  std::string name;
  std::string attribute;
  std::vector<Target> parts;

  void assign(Context& context, const Value& value) const;
};

/// Runs `body`, and gives what it prints to `text` instead of the output.
Flow capture(Context& context, const Statement& body, std::string& text);

struct Loop {
  Target target;
  Expression sequence;
  Expression filter;  ///< Or empty
  Statement body;
  Statement otherwise;  ///< Or empty

  Flow operator()(Context& context) const;
};

/// Run as a statement, it defines the macro in the current scope.
struct Macro {
  struct Parameter {
    std::string name;
    Expression fallback;  ///< Or empty
  };

  std::string name;
  std::vector<Parameter> parameters;
  bool takes_varargs = false;
  bool takes_kwargs = false;
  Statement body;

  Flow operator()(Context& context) const;
};

}  // namespace kvpress::jinja
