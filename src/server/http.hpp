#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

// HTTP itself. Nothing else in the server sees a socket or the library that handles them.
namespace kvpress::server {

constexpr size_t most_body_bytes = size_t{8} << 20;

struct HttpRequest {
  std::string method;
  std::string path;
  std::string authorization;
  bool is_from_web_page = false;
  std::string body;
  std::function<bool()> client_has_left;
};

struct HttpReply {
  int status = 200;
  std::string content_type = "application/json";
  std::string body;
  std::vector<std::pair<std::string, std::string>> headers;
  /// If set, the body is what this returns call by call, until it returns nothing. It may wait, and must not throw.
  std::function<std::optional<std::string>()> next_piece;
};

/// None of these may throw. Each connection calls them from a thread of its own.
struct HttpHandlers {
  /// Sees a request before its body is read, and may refuse it.
  std::function<std::optional<HttpReply>(const HttpRequest&)> screen;
  std::function<HttpReply(const HttpRequest&)> answer;
  /// For what is not a whole request within the limits.
  std::function<HttpReply(int status, const std::string& reason)> refuse;
};

/// Listens for as long as it lives. Its end breaks off streamed replies, and waits for the others.
class HttpServer {
 public:
  /// Throws if it cannot listen there. A `port` of 0 takes any.
  HttpServer(const std::string& host, int port, int64_t most_connections, HttpHandlers handlers);
  ~HttpServer();

  int port() const;

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace kvpress::server
