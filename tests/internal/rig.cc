#include "tests/internal/rig.h"

#include <utility>

#include "lib/api/proxy.h"
#include "lib/db/filter_builder.h"
#include "lib/db/node_access.h"
#include "lib/proxy/value_cache.h"
#include "qs/recovery.h"
#include "qs/v1/replication.pb.h"

namespace qs::test {

using internal::Deadline;
using internal::FrameStream;
using internal::Link;

class Host::EditedStream final : public FrameStream {
 public:
  EditedStream(Host& host, Link& link, const v1::FollowRequest& request)
      : host_(host), request_(request), stream_(link.Follow(request)) {}

  absl::StatusOr<bool> Read(v1::Frame& frame, Deadline deadline) override {
    QS_ASSIGN_OR_RETURN(const bool arrived, stream_->Read(frame, deadline));
    const std::lock_guard lock(host_.mu_);
    if (arrived && host_.edit_frame_) QS_RETURN_IF_ERROR(host_.edit_frame_(request_, frame));
    return arrived;
  }

 private:
  Host& host_;
  const v1::FollowRequest request_;
  const std::unique_ptr<FrameStream> stream_;
};

class Host::EditedLink final : public Link {
 public:
  EditedLink(Host& host, std::string address, std::unique_ptr<Link> link)
      : host_(host), address_(std::move(address)), link_(std::move(link)) {}
  ~EditedLink() override { gate_.Close(); }

  void Connect(Deadline deadline) override { link_->Connect(deadline); }
  void Close() override { link_->Close(); }

  std::unique_ptr<FrameStream> Follow(const v1::FollowRequest& request) override {
    return std::make_unique<EditedStream>(host_, *link_, request);
  }

  Cancel Fetch(const v1::FetchRequest& request, Deadline deadline, OnReply done) override {
    const bool probe = request.versions().empty();
    if (probe) return link_->Fetch(request, deadline, std::move(done));
    return link_->Fetch(
        request, deadline,
        gate_.Wrap([this, done = std::move(done)](absl::StatusOr<v1::FetchReply> reply) {
          host_.reply.Reach();
          {
            const std::lock_guard lock(host_.mu_);
            if (reply.ok() && host_.edit_reply_) host_.edit_reply_(address_, *reply);
          }
          done(std::move(reply));
        }));
  }

 private:
  Host& host_;
  const std::string address_;
  const std::unique_ptr<Link> link_;
  internal::CallbackGuard gate_;
};

void Host::EditFrames(FrameEditor editor) {
  const std::lock_guard lock(mu_);
  edit_frame_ = std::move(editor);
}

void Host::EditReplies(ReplyEditor editor) {
  const std::lock_guard lock(mu_);
  edit_reply_ = std::move(editor);
}

::testing::AssertionResult Host::Logs(std::string_view text) {
  std::string log;
  const bool found = Eventually([&] {
    const std::lock_guard lock(mu_);
    return (log = log_).find(text) != std::string::npos;
  });
  return ::testing::AssertionResult(found) << "the log has:\n" << log;
}

Rig::~Rig() {
  for (auto& [name, host] : hosts_) host.node_.reset();
}

Host& Rig::host(const std::string& name) {
  const std::lock_guard lock(mu_);
  return hosts_[name];
}

template <typename T, typename Options>
T& Rig::Open(const std::string& name, Options options,
             absl::StatusOr<std::unique_ptr<T>> (*open)(const Options&,
                                                        const internal::NodeEnvironment&)) {
  Host& on = host(name);
  on.node_.reset();
  on.disk.powered = true;
  options.dir = dir(name);
  options.node.hot_table_bytes = size_t{1} << 20;
  options.node.on_access = [&on](std::string_view /*key*/) { on.access.Reach(); };
  options.node.log = [&on](LogLevel /*level*/, std::string_view line) {
    const std::lock_guard lock(on.mu_);
    on.log_.append(line).append("\n");
  };
  const auto dialer = [&on, dial = network_.DialerFor(name)](const std::string& address) {
    return std::make_unique<Host::EditedLink>(on, address, Must(dial(address)));
  };
  on.node_ = Must(open(options, {&clock_, on.disk.env(), dialer}));
  network_.Serve(name, *on.node_);
  Reach(*on.node_, 0);
  AwaitLoaded(*on.node_);  // Or the loader might trip a hook.
  return static_cast<T&>(*on.node_);
}

Store& Rig::OpenRoot(const std::string& name) {
  return Open(name, StoreOptions(), internal::OpenStore);
}

Replica& Rig::OpenReplica(const std::string& name, Names upstreams) {
  return Open(name, ReplicaOptions{.upstreams = std::move(upstreams)}, internal::OpenReplica);
}

Proxy& Rig::OpenProxy(ProxyOptions options) {
  return Open("proxy", std::move(options), internal::OpenProxy);
}

void Rig::Expire(Node& node) {
  clock_.Advance(2 * std::max(StoreOptions().retention.history, StoreOptions().retention.log_age));
  Must(node.Compact());
}

Store& Rig::Promote(const std::string& name) {
  Close("root");
  Close(name);
  Must(qs::Promote(dir(name)));
  Store& successor = OpenRoot(name);
  network_.Serve("root", successor);
  return successor;
}

internal::Core& CoreOf(const Node& node) { return *internal::NodeAccess::CoreOf(node); }

std::shared_ptr<internal::Database> DatabaseOf(const Node& node) {
  return Must(CoreOf(node).db().Current());
}

void Reach(Node& node, Index index) { Must(node.WaitFor(index, kPatience)); }

void RebuildFilter(Node& node) {
  Must(internal::CommonParts::Of(node).filter_builder.Work(internal::MaintenanceMode::kEverything));
}

void StoreFetched(Proxy& proxy) { internal::ProxyParts::Of(proxy).values.Synchronize(); }

void EvictAll(Proxy& proxy) {
  StoreFetched(proxy);
  Must(internal::ProxyParts::Of(proxy).evictor.EvictAll());
  Chill(proxy);
}

bool IsHot(Node& node, std::string_view key) {
  const std::optional<Result> answer = node.TryGet(key);
  return answer && answer->ok() && (*answer)->has_value();
}

void AwaitLoaded(Node& node) {
  Must(internal::CommonParts::Of(node).table_keeper.Work(internal::MaintenanceMode::kDue));
}

void Chill(Node& node) {
  AwaitLoaded(node);
  Must(CoreOf(node).db().BetweenCommits([&](internal::Database& /*database*/) {
    CoreOf(node).cache().DropValues();
    return absl::OkStatus();
  }));
}

}  // namespace qs::test
