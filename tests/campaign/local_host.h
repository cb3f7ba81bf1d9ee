// Nodes in this process, each with a disk, a clock and wires that can be made to fail.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "tests/campaign/disk.h"
#include "tests/campaign/fleet.h"
#include "tests/campaign/wires.h"

namespace qs::campaign {

// Real time, on a machine whose date can be set. Thread-safe.
class JumpingClock final : public internal::Runtime {
 public:
  absl::Time Wall() const override { return System().Wall() + absl::Milliseconds(offset_.load()); }
  void Jump(absl::Duration by) { offset_ += absl::ToInt64Milliseconds(by); }

 private:
  std::atomic<int64_t> offset_ = 0;
};

class LocalHost : public Host {
 public:
  LocalHost(NodeSpec spec, const std::string& dir, History& history, Wires& wires);
  ~LocalHost() override;

  void Start() final;
  // The host stays stopped if its node refuses to open.
  virtual absl::Status TryStart();
  void Stop() override;
  void Kill() override;
  void Forget() override;
  // Strikes just before one of the node's next few changes to a file, or soon if it makes none.
  void Crash(bool power_cut, Dice& dice);
  // Strikes before the first change to a file for which `now` is true, or else after `patience`.
  // The change waits for `now`.
  void CrashWhen(const std::function<bool()>& now, absl::Duration patience, bool power_cut,
                 Dice& dice);
  // Expires all the log and history that no follower or watcher is holding.
  absl::Status Expire();
  // A root loses only log or history, since nothing could bring its data back.
  Fault::Heal Damage(Dice& dice);

  Node& node() const { return *node_; }
  // Its index when it last started, before it heard from any other node.
  Index opened_at() const { return opened_at_; }
  Disk& disk() { return disk_; }
  JumpingClock& clock() { return clock_; }

 protected:
  // At the instant of a crash. The node runs on for a moment, and nobody may hear from it.
  virtual void Unplug();

 private:
  bool MayStillBeDamaged() const;

  Wires& wires_;
  Disk disk_;
  JumpingClock clock_;
  std::shared_ptr<Node> node_;
  Index opened_at_ = 0;
  std::unique_ptr<AttachServer> attach_server_;
  bool may_be_damaged_ = false;
};

class LocalFleet : public Fleet {
 public:
  LocalFleet(History& history, const std::vector<NodeSpec>& topology);
  ~LocalFleet() override;

  std::vector<Fault> Faults() override;

  LocalHost& host(std::string_view name) const;
  Wires& wires() { return wires_; }

 protected:
  // Starts the host.
  void Add(std::unique_ptr<LocalHost> host);
  void Add(const NodeSpec& spec);

 private:
  Fault::Heal Disturb(const Host& host, Wires::Trouble trouble);
  Fault::Heal Isolate(const Host& host);
  Fault::Heal CutPowerBehindAChild(LocalHost& parent, Dice& dice);
  Fault::Heal Upkeep(const absl::Status& status) const;

  Wires wires_;
};

}  // namespace qs::campaign
