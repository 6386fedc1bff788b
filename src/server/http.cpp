#include "server/http.hpp"

#define CPPHTTPLIB_LISTEN_BACKLOG 1024
// An idle connection would wake a hundred times a second, on a core that the model is using.
#define CPPHTTPLIB_KEEPALIVE_TIMEOUT_CHECK_INTERVAL_USECOND 250000
#include <httplib.h>

#include "core/fail.hpp"
#include "core/stopwatch.hpp"

namespace kvpress::server {
namespace {

constexpr int most_silent_seconds = 10;
constexpr int most_body_seconds = 60;
/// For which a client may leave its reply unread, once the buffers are full.
constexpr int most_unread_seconds = 30;

/// httplib's own pool can leave a connection waiting behind one that streams for minutes.
class ThreadPerConnection : public httplib::TaskQueue {
 public:
  explicit ThreadPerConnection(int64_t most_threads) : most_threads_(most_threads) {}

  bool enqueue(std::function<void()> connection) override {
    const std::scoped_lock lock(mutex_);
    if (threads_ >= most_threads_) return false;
    try {
      std::thread([this, connection = std::move(connection)] { run(connection); }).detach();
    } catch (const std::system_error&) {
      return false;
    }
    ++threads_;
    return true;
  }

  void shutdown() override {
    std::unique_lock lock(mutex_);
    thread_ended_.wait(lock, [&] { return threads_ == 0; });
  }

 private:
  void run(const std::function<void()>& connection) {
    connection();
    const std::scoped_lock lock(mutex_);
    --threads_;
    thread_ended_.notify_all();
  }

  const int64_t most_threads_;
  std::mutex mutex_;
  std::condition_variable thread_ended_;
  int64_t threads_ = 0;
};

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
  if (status == httplib::RequestTimeout_408) return fmt::format("a body must arrive in {} seconds", most_body_seconds);
  return fmt::format("this is not a whole HTTP request with under {} headers, and lines of at most {} bytes",
                     CPPHTTPLIB_HEADER_MAX_COUNT, CPPHTTPLIB_HEADER_MAX_LENGTH);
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
      // httplib would cut any reply to the range that a client asks for.
      const_cast<httplib::Request&>(request).ranges.clear();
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
    const detail::Stopwatch watch;
    const bool is_whole = read([&](const char* bytes, size_t count) {
      whole.body.append(bytes, count);
      return watch.seconds() < most_body_seconds;
    });
    if (is_whole) return send(handlers_.answer(whole), response);
    if (watch.seconds() >= most_body_seconds) response.status = httplib::RequestTimeout_408;
    response.status = std::max<int>(response.status, httplib::BadRequest_400);
  }

  const HttpHandlers handlers_;
  int port_;
  httplib::Server http_;
  std::thread thread_;
};

HttpServer::HttpServer(const std::string& host, int port, int64_t most_connections, HttpHandlers handlers)
    : listener_(std::make_unique<Listener>(host, port, most_connections, std::move(handlers))) {}
HttpServer::~HttpServer() = default;

int HttpServer::port() const { return listener_->port(); }

}  // namespace kvpress::server
