#pragma once

#define CPPHTTPLIB_LISTEN_BACKLOG 1024
// An idle connection would wake a hundred times a second, on a core that the model is using.
#define CPPHTTPLIB_KEEPALIVE_TIMEOUT_CHECK_INTERVAL_USECOND 250000
#include <httplib.h>

// Where httplib's own handling of connections would let one client hold up others.
namespace kvpress::server {

constexpr int most_request_seconds = 60;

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

/// A connection from which one request may be read, for a limited time and until the server stops.
class RequestStream : public httplib::Stream {
 public:
  RequestStream(httplib::Stream& inner, const std::atomic<socket_t>& listener) : inner_(inner), listener_(listener) {}

  ssize_t read(char* bytes, size_t count) override {
    has_failed_ = has_failed_ || listener_ == INVALID_SOCKET || std::chrono::steady_clock::now() > deadline_;
    const ssize_t result = has_failed_ ? -1 : inner_.read(bytes, count);
    has_failed_ = result < 0;
    return result;
  }
  bool has_failed() const { return has_failed_; }

  ssize_t write(const char* bytes, size_t count) override { return inner_.write(bytes, count); }
  bool is_readable() const override { return inner_.is_readable(); }
  bool wait_readable() const override { return inner_.wait_readable(); }
  bool wait_writable() const override { return inner_.wait_writable(); }
  bool is_peer_alive() const override { return inner_.is_peer_alive(); }
  void get_remote_ip_and_port(std::string& ip, int& port) const override { inner_.get_remote_ip_and_port(ip, port); }
  void get_local_ip_and_port(std::string& ip, int& port) const override { inner_.get_local_ip_and_port(ip, port); }
  socket_t socket() const override { return inner_.socket(); }
  time_t duration() const override { return inner_.duration(); }

 private:
  httplib::Stream& inner_;
  const std::atomic<socket_t>& listener_;
  const std::chrono::steady_clock::time_point deadline_ =
      std::chrono::steady_clock::now() + std::chrono::seconds(most_request_seconds);
  bool has_failed_ = false;
};

/// httplib's timeout is for each read, so bytes that trickle in could hold a thread, and a shutdown, for ever.
class ServerWithDeadlines : public httplib::Server {
  bool process_and_close_socket(socket_t socket) override {
    // It would cut any reply to the range that a client asks for.
    const auto ignore_ranges = [](httplib::Request& request) { request.ranges.clear(); };
    const bool is_sound = httplib::detail::process_server_socket(
        svr_sock_, socket, keep_alive_max_count_, keep_alive_timeout_sec_, read_timeout_sec_, read_timeout_usec_,
        write_timeout_sec_, write_timeout_usec_, [&](httplib::Stream& connection, bool is_last, bool& is_closed) {
          RequestStream stream(connection, svr_sock_);
          return process_request(stream, "", 0, "", 0, is_last, is_closed, ignore_ranges) && !stream.has_failed();
        });
    httplib::detail::shutdown_socket(socket);
    httplib::detail::close_socket(socket);
    return is_sound;
  }
};

}  // namespace kvpress::server
