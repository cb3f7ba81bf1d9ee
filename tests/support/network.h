// Loopback ports that a test owns, and a link that it can break.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>
#include <thread>

namespace qs::test {

// Keeps a port on 127.0.0.1 from being handed to anyone else. A server may listen on it, stop and
// listen again; in between, connections are refused and cannot reach another test's server.
class ReservedPort {
 public:
  ReservedPort();
  ReservedPort(const ReservedPort&) = delete;
  ReservedPort& operator=(const ReservedPort&) = delete;
  ~ReservedPort();

  uint16_t port() const { return port_; }
  const std::string& address() const { return address_; }

 private:
  friend class Forwarder;
  int socket_;
  uint16_t port_ = 0;
  std::string address_;
};

// Relays TCP connections to another port on 127.0.0.1. Thread-safe.
class Forwarder {
 public:
  // Bytes take `delay` in each direction, to within a few milliseconds.
  explicit Forwarder(uint16_t target_port, std::chrono::milliseconds delay = {});
  ~Forwarder();

  const std::string& address() const { return listener_.address(); }

  // Each returns once it is in force.
  void Freeze() { Set(State::kFrozen); }  // As a stopped process: connections stay, nothing moves.
  void Cut() { Set(State::kCut); }        // As a killed one: connections close, new ones too.
  void Restore() { Set(State::kOpen); }

  // Freezes by itself once `bytes` more have come from the target.
  void FreezeAfter(uint64_t bytes) { freeze_at_ = bytes_from_target_ + bytes; }
  bool frozen() const { return state_ == State::kFrozen; }

  uint64_t connections() const { return connections_; }
  uint64_t bytes_from_target() const { return bytes_from_target_; }

 private:
  enum class State : uint8_t { kOpen, kFrozen, kCut, kStopped };
  struct Link;

  void Set(State state);
  void Run();
  bool Relay(Link& link);

  const uint16_t target_port_;
  const std::chrono::milliseconds delay_;
  ReservedPort listener_;
  std::atomic<State> state_ = State::kOpen;
  std::atomic<uint64_t> rounds_ = 0;
  std::atomic<uint64_t> connections_ = 0;
  std::atomic<uint64_t> bytes_from_target_ = 0;
  std::atomic<uint64_t> freeze_at_ = UINT64_MAX;
  std::thread thread_;
};

}  // namespace qs::test
