#include "server/http.hpp"

#include "core/fail.hpp"
#include "server/http_connections.hpp"

namespace kvpress::server {
namespace {

constexpr int most_silent_seconds = 10;
/// For which a client may leave its reply unread, once the buffers are full.
constexpr int most_unread_seconds = 30;

HttpRequest without_body(const httplib::Request& request) {
  return {.method = request.method == "HEAD" ? "GET" : request.method,
          .path = request.path,
          .authorization = request.get_header_value("Authorization"),
          .is_from_web_page = request.has_header("Origin"),
          .client_has_left = request.is_connection_closed};
}

void send(HttpReply reply, httplib::Response& response) {
  response.status = reply.status;
  for (const auto& [name, value] : reply.headers) response.set_header(name, value);
  if (!reply.next_piece) return response.set_content(std::move(reply.body), reply.content_type);
  response.set_chunked_content_provider(
      reply.content_type, [next_piece = std::move(reply.next_piece)](size_t /*offset*/, httplib::DataSink& sink) {
        const std::optional<std::string> piece = next_piece();
        if (!piece) sink.done();
        return !piece || piece->empty() || sink.write(piece->data(), piece->size());
      });
}

std::string reason_for(int status) {
  if (status == httplib::PayloadTooLarge_413) return fmt::format("a body may have {} MiB", most_body_bytes >> 20);
  if (status == httplib::UnsupportedMediaType_415) return "a body must be JSON, and not compressed";
  return fmt::format(
      "expected a whole HTTP request within {} seconds, with under {} headers and lines of at most {} bytes",
      most_request_seconds, CPPHTTPLIB_HEADER_MAX_COUNT, CPPHTTPLIB_HEADER_MAX_LENGTH);
}

}  // namespace

class HttpServer::Listener {
 public:
  Listener(const std::string& host, int port, int64_t most_connections, HttpHandlers handlers)
      : handlers_(std::move(handlers)), port_(port) {
    http_.new_task_queue = [most_connections] { return new ThreadPerConnection(most_connections); };
    // By default, a second server could take the same port and half of the requests.
    http_.set_socket_options([](socket_t socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });
    http_.set_tcp_nodelay(true);
    http_.set_payload_max_length(most_body_bytes);
    http_.set_read_timeout(most_silent_seconds);
    http_.set_keep_alive_timeout(most_silent_seconds);
    http_.set_write_timeout(most_unread_seconds);
    add_handlers();

    errno = 0;
    if (port == 0) port_ = http_.bind_to_any_port(host);
    if (port == 0 ? port_ < 0 : !http_.bind_to_port(host, port)) {
      const bool is_from_bind = errno == EADDRINUSE || errno == EACCES || errno == EADDRNOTAVAIL;
      detail::fail("cannot listen on {}, port {}: {}", host, port,
                   is_from_bind ? std::generic_category().message(errno) : "the host is not known");
    }
    thread_ = std::thread([this] { http_.listen_after_bind(); });
    http_.wait_until_ready();
  }

  ~Listener() {
    http_.stop();
    thread_.join();
  }

  int port() const { return port_; }

 private:
  using Handled = httplib::Server::HandlerResponse;

  void add_handlers() {
    http_.set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      std::optional<HttpReply> reply = reply_without_body(request);
      if (reply) send(std::move(*reply), response);
      return reply ? Handled::Handled : Handled::Unhandled;
    });
    // With a reader, the body is taken as it is, even under the type of a form that curl gives it.
    http_.Post(".*", [this](const httplib::Request& request, httplib::Response& response,
                            const httplib::ContentReader& read) { answer_with_body(request, response, read); });
    http_.set_error_handler([this](const httplib::Request& /*request*/, httplib::Response& response) {
      if (!response.body.empty()) return Handled::Unhandled;
      response.headers.erase("Content-Type");
      send(handlers_.refuse(response.status, reason_for(response.status)), response);
      return Handled::Handled;
    });
  }

  std::optional<HttpReply> reply_without_body(const httplib::Request& request) const {
    const HttpRequest head = without_body(request);
    if (std::optional<HttpReply> refusal = handlers_.screen(head)) return refusal;
    if (head.method != "POST" || !httplib::detail::expect_content(request)) return handlers_.answer(head);
    if (request.get_header_value_u64("Content-Length") > most_body_bytes)
      return HttpReply{.status = httplib::PayloadTooLarge_413};
    if (request.is_multipart_form_data()) return HttpReply{.status = httplib::UnsupportedMediaType_415};
    return std::nullopt;
  }

  void answer_with_body(const httplib::Request& request, httplib::Response& response,
                        const httplib::ContentReader& read) const {
    HttpRequest whole = without_body(request);
    const bool is_whole = read([&](const char* bytes, size_t count) {
      whole.body.append(bytes, count);
      return true;
    });
    if (is_whole) return send(handlers_.answer(whole), response);
    response.status = std::max<int>(response.status, httplib::BadRequest_400);
  }

  const HttpHandlers handlers_;
  int port_;
  ServerWithDeadlines http_;
  std::thread thread_;
};

HttpServer::HttpServer(const std::string& host, int port, int64_t most_connections, HttpHandlers handlers)
    : listener_(std::make_unique<Listener>(host, port, most_connections, std::move(handlers))) {}
HttpServer::~HttpServer() = default;

int HttpServer::port() const { return listener_->port(); }

}  // namespace kvpress::server
