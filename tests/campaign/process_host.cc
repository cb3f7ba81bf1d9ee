#include "tests/campaign/process_host.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "lib/util/status.h"
#include "qs/client.h"
#include "qs/server.h"
#include "tests/support/status.h"

namespace qs::campaign {
namespace {

using test::Must;

constexpr const char* kThisProgram = "/proc/self/exe";

sigset_t StopSignal() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  return signals;
}

pid_t Spawn(std::vector<std::string> arguments, int input = STDIN_FILENO) {
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);
  const sigset_t stop = StopSignal();
  const pid_t parent = getpid();
  // The mask survives fork and exec, so it holds however early the signal comes.
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &stop, &before);
  const pid_t child = fork();
  if (child != 0) pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (child > 0) return child;
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent) {
    dup2(input, STDIN_FILENO);
    execv(argv[0], argv.data());
  }
  _exit(1);
}

}  // namespace

ProcessHost::ProcessHost(NodeSpec spec, std::string dir, History& history, Security security,
                         Command command)
    : Host(std::move(spec), std::move(dir), history),
      security_(std::move(security)),
      command_(std::move(command)) {}

ProcessHost::~ProcessHost() {
  if (pid_ != 0) End(SIGKILL);
}

void ProcessHost::Start() {
  pid_ = Spawn(command_(*this));
  // A client outlives restarts, so its reconnecting and its watches' resuming are checked too.
  if (std::exchange(connected_, true)) return;
  OpenSession(Must(
      Client::Connect({.address = address(), .security = security_, .timeout = absl::Seconds(2)})));
}

void ProcessHost::Stop() {
  CollectStats();
  Expect(End(SIGTERM), 0);
}

void ProcessHost::Kill() {
  CollectStats();
  Expect(End(SIGKILL), SIGKILL);
}

void ProcessHost::Forget() {
  Host::Forget();
  session()->reader->Close();
  connected_ = false;
}

std::vector<Fault> ProcessHost::Signals() {
  const auto kill = [](Host& host, Dice& /*dice*/) {
    host.Kill();
    return [&host] { host.Start(); };
  };
  const auto freeze = [](Host& host, Dice& /*dice*/) {
    const auto& process = static_cast<ProcessHost&>(host);
    process.Freeze();
    return [&process] { process.Signal(SIGCONT); };
  };
  return {{"SIGKILL", 30, kill}, {"SIGSTOP", 12, freeze}};
}

void ProcessHost::Signal(int signal) const {
  if (pid_ != 0) kill(pid_, signal);
}

// A signal only asks, so this waits until the process has stopped.
void ProcessHost::Freeze() const {
  Signal(SIGSTOP);
  siginfo_t ignored{};
  waitid(P_PID, pid_, &ignored, WSTOPPED | WEXITED | WNOWAIT);
}

int ProcessHost::End(int signal) {
  Signal(signal);
  int status = -1;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return status;
}

void ProcessHost::Expect(int status, int expected) const {
  if (status == expected) return;
  throw std::runtime_error(fmt::format("{} ended by itself, with wait status {}", name(), status));
}

ProcessFleet::ProcessFleet(History& history) : Fleet(history) {
  const Security security{.token_file = test::WriteTokenFile(dir_ / "token")};
  const auto command = [this, security](const ProcessHost& host) {
    std::vector<std::string> words = {kThisProgram, kNodeCommand, host.name(), host.dir(),
                                      security.token_file};
    for (const std::unique_ptr<Host>& member : hosts_) {
      words.push_back(static_cast<const ProcessHost&>(*member).address());
    }
    return words;
  };
  for (const NodeSpec& spec : Topology()) {
    hosts_.push_back(
        std::make_unique<ProcessHost>(spec, dir_ / spec.name, history, security, command));
  }
  for (const std::unique_ptr<Host>& host : hosts_) host->Start();
}

ProcessFleet::~ProcessFleet() {
  for (const pid_t reader : readers_) {
    kill(reader, SIGKILL);
    waitpid(reader, nullptr, 0);
  }
}

std::unique_ptr<AttachedClient> ProcessFleet::Attach() {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "socketpair");
  }
  internal::Descriptor ours(ends[0]);
  const internal::Descriptor theirs(ends[1]);
  std::vector<std::string> arguments = AttachAddresses();
  arguments.insert(arguments.begin(), {kThisProgram, kReaderCommand});
  readers_.push_back(Spawn(std::move(arguments), theirs.get()));
  return ClientOfProcess(std::move(ours));
}

std::vector<Fault> ProcessFleet::Faults() {
  std::vector<Fault> faults = Fleet::Faults();
  for (Fault& fault : ProcessHost::Signals()) faults.push_back(std::move(fault));
  return faults;
}

int RunNodeProcess(const std::vector<std::string>& arguments) {
  const std::string& name = arguments.at(0);
  const Security security{.token_file = arguments.at(2)};
  std::map<std::string, std::string> addresses;
  NodeSpec spec;
  for (const NodeSpec& member : Topology()) {
    addresses.emplace(member.name, arguments.at(3 + addresses.size()));
    if (member.name == name) spec = member;
  }
  for (std::string& peer : spec.upstreams) peer = addresses.at(peer);
  for (std::string& peer : spec.replicas) peer = addresses.at(peer);
  for (std::string& peer : spec.relays) peer = addresses.at(peer);

  const std::unique_ptr<Node> node = Must(OpenNode(spec, arguments.at(1), {}, security));
  // Snapshots are slow enough to be interrupted.
  const std::unique_ptr<Server> server = Must(Server::Start(
      {.listen = addresses.at(name), .security = security, .snapshot_bytes_per_second = 1 << 20},
      *node));
  const std::unique_ptr<AttachServer> attach_server =
      ServeAttachedReaders(spec, arguments.at(1), *node);
  const sigset_t stop = StopSignal();
  int signal = 0;
  sigwait(&stop, &signal);
  server->Shutdown(absl::Milliseconds(50));
  return 0;
}

}  // namespace qs::campaign
