#include "bench/peers/empty_call.h"

#include <memory>
#include <string>

#include "bench/peers/channel.h"
#include "bench/support/measure.h"
#include "empty_call.grpc.pb.h"

namespace qs::bench {
namespace {

class EmptyCalls final : public Idle::Service {
 public:
  EmptyCalls() {
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                  .AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0)
                  .RegisterService(this)
                  .BuildAndStart();
    Require(server_ != nullptr, "cannot listen on loopback");
    stub_ = Idle::NewStub(NewChannel("127.0.0.1:" + std::to_string(port)));
  }

  grpc::Status Call(grpc::ServerContext*, const Nothing*, Nothing*) override {
    return grpc::Status::OK;
  }

  ~EmptyCalls() override { echo_context_.TryCancel(); }

  grpc::Status Echo(grpc::ServerContext*,
                    grpc::ServerReaderWriter<Nothing, Nothing>* stream) override {
    for (Nothing nothing; stream->Read(&nothing) && stream->Write(nothing);) {
    }
    return grpc::Status::OK;
  }

  void EchoOne() {
    if (echoes_ == nullptr) echoes_ = stub_->Echo(&echo_context_);
    Nothing nothing;
    Require(echoes_->Write(nothing) && echoes_->Read(&nothing), "an echo failed");
  }

  void MakeOne() {
    grpc::ClientContext context;
    Nothing reply;
    const grpc::Status status = stub_->Call(&context, Nothing(), &reply);
    Require(status.ok(), status.error_message());
  }

 private:
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Idle::Stub> stub_;
  grpc::ClientContext echo_context_;
  std::unique_ptr<grpc::ClientReaderWriter<Nothing, Nothing>> echoes_;
};

}  // namespace

std::function<void()> StartEmptyCalls() {
  return [calls = std::make_shared<EmptyCalls>()] { calls->MakeOne(); };
}

std::function<void()> StartEmptyEchoes() {
  return [calls = std::make_shared<EmptyCalls>()] { calls->EchoOne(); };
}

}  // namespace qs::bench
