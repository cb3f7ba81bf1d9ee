#include "qs/listener.h"

#include <utility>

#include "lib/rpc/server/listener.h"
#include "lib/util/process.h"
#include "lib/util/status.h"

namespace qs {
namespace {

// In a forked child, stopping would shut the socket down for the parent too.
class ForkSafeListener final : public Listener {
 public:
  explicit ForkSafeListener(std::unique_ptr<Listener> listener) : listener_(std::move(listener)) {}
  ~ForkSafeListener() override { internal::LeakIfAbandoned(listener_); }

  const std::string& address() const override { return listener_->address(); }

  absl::Status Start(Handler handler) override {
    QS_RETURN_IF_ERROR(internal::CheckProcess());
    return listener_->Start(std::move(handler));
  }

  void Stop() override {
    if (!internal::Abandoned()) listener_->Stop();
  }

  absl::Status Health() override {
    QS_RETURN_IF_ERROR(internal::CheckProcess());
    return listener_->Health();
  }

  ListenerStats Stats() override {
    return internal::Abandoned() ? ListenerStats() : listener_->Stats();
  }

  void ReportRefusedCredentials(std::string_view caller, std::string_view cause) override {
    if (!internal::Abandoned()) listener_->ReportRefusedCredentials(caller, cause);
  }

 private:
  std::unique_ptr<Listener> listener_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(const ListenerOptions& options) {
  QS_RETURN_IF_ERROR(internal::EnterProcess());
  QS_ASSIGN_OR_RETURN(std::unique_ptr<Listener> listener, internal::OpenListener(options));
  return std::make_unique<ForkSafeListener>(std::move(listener));
}

}  // namespace qs
