#include "server/server.hpp"

#include <fmt/format.h>

#include <semaphore>

#include "server/exchange.hpp"
#include "server/secrets.hpp"

namespace kvpress::server {
namespace {

/// For idle connections, refusals and health checks, beside one for each answer that may run or wait.
constexpr int64_t spare_connections = 256;

/// Bounds the memory and the cores that parsing and tokenizing take.
class ReadingPlaces {
 public:
  void lock() { places_.acquire(); }
  void unlock() { places_.release(); }

 private:
  std::counting_semaphore<> places_{4};
};

Json parse_body(const HttpRequest& request) {
  Json body = detail::parse_json(request.body, request_source);
  if (!body.is_object()) throw ApiError(400, fmt::format("{}: the body must be a JSON object", request_source));
  return body;
}

constexpr std::string_view bearer_scheme = "bearer ";

bool has_bearer_token(const HttpRequest& request) {
  const auto same_letter = [](char small, unsigned char any) { return small == std::tolower(any); };
  return std::ranges::equal(bearer_scheme, request.authorization.substr(0, bearer_scheme.size()), same_letter);
}

/// Without its scheme, if that is the usual one.
std::string_view key_of(const HttpRequest& request) {
  const std::string_view header = request.authorization;
  return has_bearer_token(request) ? header.substr(bearer_scheme.size()) : header;
}

HttpReply json_reply(const OrderedJson& value) { return {.body = detail::dump(value)}; }

/// The routes, and who may use them.
class Api {
 public:
  Api(const Pipeline& pipeline, const ServerOptions& options)
      : pipeline_(pipeline),
        options_(options),
        model_name_(options.served_model_name.empty() ? pipeline.model().info()->name : options.served_model_name),
        keys_(options.api_keys),
        orders_(pipeline, options),
        metrics_(options.engine),
        dispatcher_(pipeline.model(), options, orders_, metrics_) {}

  void run() {
    const HttpServer http(
        options_.host, options_.port, dispatcher_.capacity() + spare_connections,
        {.screen = std::bind_front(&Api::screen, this),
         .answer = std::bind_front(&Api::answer, this),
         .refuse = [this](int status, const std::string& reason) { return refusal("other", {status, reason}); }});
    const bool is_ipv6 = options_.host.find(':') != std::string::npos;
    options_.log(
        fmt::format("listening on http://{}:{}", is_ipv6 ? "[" + options_.host + "]" : options_.host, http.port()));
    dispatcher_.run();
  }

 private:
  struct Route {
    std::string path;
    std::string method;
    HttpReply (Api::*handle)(const HttpRequest&);
    bool needs_key = true;
  };

  static const Route* route_of(const HttpRequest& request) {
    static const std::vector<Route> routes{{"/v1/chat/completions", "POST", &Api::complete_chat},
                                           {"/v1/completions", "POST", &Api::complete_prompt},
                                           {"/v1/models", "GET", &Api::list_models},
                                           {"/v1/models/", "GET", &Api::show_model},
                                           {"/tokenize", "POST", &Api::tokenize},
                                           {"/detokenize", "POST", &Api::detokenize},
                                           {"/health", "GET", &Api::health, false},
                                           {"/metrics", "GET", &Api::show_metrics, false}};
    const auto found = std::ranges::find_if(routes, [&](const Route& route) {
      return route.path.ends_with('/') ? request.path.starts_with(route.path) : request.path == route.path;
    });
    return found != routes.end() ? &*found : nullptr;
  }

  bool has_key(const HttpRequest& request) const {
    return has_bearer_token(request) && keys_.contains(key_of(request));
  }

  std::optional<HttpReply> screen(const HttpRequest& request) {
    const Route* const route = route_of(request);
    if (route == nullptr) return refusal("other", {404, "there is no such route; OpenAI's are under /v1", "not_found"});
    if (route->needs_key && !options_.api_keys.empty() && !has_key(request))
      return refusal(route->path, {401, "the API key is missing or wrong", "invalid_api_key"});
    // Else any page that the server's owner opens could make it work.
    if (request.is_from_web_page && options_.api_keys.empty())
      return refusal(route->path, {403, "a request with an Origin header needs a server with --api-key"});
    if (request.method == route->method) return std::nullopt;
    HttpReply reply = refusal(route->path, {405, fmt::format("{} takes only {}", route->path, route->method)});
    reply.headers.emplace_back("Allow", route->method);
    return reply;
  }

  HttpReply answer(const HttpRequest& request) {
    const Route& route = *route_of(request);
    try {
      HttpReply reply = (this->*route.handle)(request);
      metrics_.note_reply(route.path, reply.status);
      return reply;
    } catch (...) {
      return refusal(route.path, ApiError::from(std::current_exception()));
    }
  }

  /// The reason stays out of the log, as it may quote the request.
  HttpReply refusal(const std::string& route, const ApiError& error) {
    metrics_.note_reply(route, error.status());
    options_.log(
        fmt::format("status {} for {}", error.status(), route == "other" ? "a request without a route" : route));
    HttpReply reply{.status = error.status(), .body = detail::dump(error.json())};
    if (error.status() == 429 || error.status() == 503) reply.headers.emplace_back("Retry-After", "1");
    if (error.status() == 401) reply.headers.emplace_back("WWW-Authenticate", "Bearer");
    return reply;
  }

  HttpReply complete_chat(const HttpRequest& request) { return complete(request, Endpoint::chat); }
  HttpReply complete_prompt(const HttpRequest& request) { return complete(request, Endpoint::completion); }

  HttpReply complete(const HttpRequest& request, Endpoint endpoint) {
    dispatcher_.check_room(1);
    const auto order = std::make_shared<const Order>(read_order(request, endpoint));
    dispatcher_.check_room(order->choices());
    std::vector<GenerationRequest> choices;
    for (int64_t index = 0; index < order->choices(); ++index) choices.push_back(orders_.request_for(*order, index));
    Completion completion(order, pipeline_.tokenizer(), model_name_);
    return std::make_shared<Exchange>(dispatcher_, std::move(completion), request.client_has_left, options_.log)
        ->reply(std::move(choices));
  }

  Order read_order(const HttpRequest& request, Endpoint endpoint) {
    const std::scoped_lock place(reading_places_);
    const Json body = parse_body(request);
    return orders_.read(Field(body, request_source), request.body, key_of(request), endpoint);
  }

  HttpReply tokenize(const HttpRequest& request) {
    const std::scoped_lock place(reading_places_);
    const Json body = parse_body(request);
    const Field fields(body, request_source);
    const PromptReader& prompts = orders_.prompts();
    refuse_unsupported_fields(fields, fields["messages"] ? Endpoint::chat : Endpoint::completion,
                              "add_generation_prompt");
    const ChatOptions chat{fields["add_generation_prompt"].flag_or(true), orders_.enables_thinking(fields)};
    const std::vector<TokenId> tokens =
        fields["messages"] ? prompts.of_chat(read_chat(fields, request.body, chat), fields).tokens()
                           : prompts.tokens(fields["prompt"], fields["add_special_tokens"].flag_or(true));
    return json_reply(
        {{"count", tokens.size()}, {"max_model_len", pipeline_.model().info()->max_positions}, {"tokens", tokens}});
  }

  HttpReply detokenize(const HttpRequest& request) {
    const std::scoped_lock place(reading_places_);
    const Json body = parse_body(request);
    const std::vector<TokenId> tokens = orders_.prompts().tokens(Field(body, request_source)["tokens"]);
    return json_reply({{"prompt", pipeline_.tokenizer().decode(tokens, /*keep_special=*/true)}});
  }

  OrderedJson model() const {
    return {{"id", model_name_},
            {"object", "model"},
            {"created", started_},
            {"owned_by", "kvpress"},
            {"max_model_len", pipeline_.model().info()->max_positions}};
  }

  HttpReply list_models(const HttpRequest& /*request*/) {
    return json_reply({{"object", "list"}, {"data", OrderedJson::array({model()})}});
  }

  HttpReply show_model(const HttpRequest& request) {
    if (request.path != "/v1/models/" + model_name_) throw ApiError::unknown_model(model_name_);
    return json_reply(model());
  }

  HttpReply health(const HttpRequest& /*request*/) {
    if (options_.should_stop()) throw ApiError::shutting_down();
    return json_reply({{"status", "ok"}});
  }

  HttpReply show_metrics(const HttpRequest& /*request*/) {
    return {.content_type = "text/plain; version=0.0.4; charset=utf-8", .body = metrics_.text(dispatcher_.stats())};
  }

  const Pipeline& pipeline_;
  const ServerOptions& options_;
  const std::string model_name_;
  const Secrets keys_;
  const int64_t started_ = std::time(nullptr);
  const OrderReader orders_;
  ReadingPlaces reading_places_;
  Metrics metrics_;
  Dispatcher dispatcher_;
};

}  // namespace

void serve(const Pipeline& pipeline, const ServerOptions& options) { Api(pipeline, options).run(); }

}  // namespace kvpress::server
