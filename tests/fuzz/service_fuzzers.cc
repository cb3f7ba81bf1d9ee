// What other services answer: Consul, S3, a container's agent for AWS keys, and etcd. Each fuzzer
// plays the service itself, on loopback, and its input is the replies to successive requests.
#include <fcntl.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "etcd/qs_etcd.pb.h"
#include "lib/ext/archive/aws_config.h"
#include "lib/ext/archive/bucket.h"
#include "lib/ext/consul/consul.h"
#include "lib/ext/etcd/etcd_log.h"
#include "lib/replication/chunk.h"
#include "lib/util/coding.h"
#include "lib/util/descriptor.h"
#include "qs/archive.h"
#include "qs/listener.h"
#include "qs/v1/replication.pb.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/support/files.h"

namespace qs::internal {
namespace {

// The replies that have yet to be given. Thread-safe.
class Script {
 public:
  void Set(std::deque<std::string> replies) {
    const std::lock_guard lock(mu_);
    replies_ = std::move(replies);
  }
  std::string NextOr(const std::string& last) {
    const std::lock_guard lock(mu_);
    if (replies_.empty()) return last;
    std::string reply = std::move(replies_.front());
    replies_.pop_front();
    return reply;
  }

 private:
  std::mutex mu_;
  std::deque<std::string> replies_;
};

class HttpService {
 public:
  HttpService() {
    const auto answer = [this](int socket, const std::string& /*peer*/) {
      Answer(Descriptor(socket));
    };
    Require(listener_->Start(answer).ok(), "the service starts");
  }

  std::string url() const { return "http://" + listener_->address(); }
  // Form feeds separate the replies, each of which starts with its status code.
  void Play(std::string_view input) { script_.Set(absl::StrSplit(std::string(input), '\f')); }

 private:
  void Answer(const Descriptor& client) {
    fcntl(client.get(), F_SETFL, 0);  // It may block, since there is one request at a time.
    std::string request;
    for (std::array<char, 4096> buffer{}; request.find("\r\n\r\n") == std::string::npos;) {
      const ssize_t size = read(client.get(), buffer.data(), buffer.size());
      if (size == 0 || (size < 0 && errno != EINTR)) return;
      if (size > 0) request.append(buffer.data(), size);
    }
    const std::string reply = "HTTP/1.1 " + script_.NextOr("404\r\n\r\n");
    send(client.get(), reply.data(), reply.size(), MSG_NOSIGNAL);
  }

  Script script_;
  const std::unique_ptr<Listener> listener_ = Listener::Open({.listen = "127.0.0.1:0"}).value();
};

// The addresses that it finds are only returned, and nothing connects to them.
void FuzzConsul(std::string_view input) {
  thread_local HttpService agent;
  agent.Play(input);
  const CancellationToken never;
  const auto endpoints = Consul::Open({.url = agent.url()}).value()->LookUp("qs", 2, never);
  Require(!endpoints.ok() || endpoints->size() <= input.size(), "each instance is in a reply");
}

Seeds ConsulSeeds() {
  const std::string instance =
      R"([{"Node":{"Address":"::1","TaggedAddresses":{"lan":"a"}},"Checks":[{"Status":"passing"}],)"
      R"("Service":{"Address":"a","Port":1,"TaggedAddresses":{"wan":{"Address":"b","Port":2}}}}])";
  return {"200\r\n\r\n[\"near\",\"far\"]\f200\r\n\r\n" + instance + "\f200\r\nAge: 3\r\n\r\n" +
          instance};
}

// Leaves nothing of the environment that could lead to real keys or another server.
struct AwsService : HttpService {
  explicit AwsService(bool fixed_keys) {
    // NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment yet.
    clearenv();
    setenv("AWS_ENDPOINT_URL", url().c_str(), 1);
    setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", url().c_str(), 1);
    if (!fixed_keys) return;
    for (const char* name : {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}) setenv(name, "key", 1);
    // NOLINTEND(concurrency-mt-unsafe)
  }
};

// The input is also tried as the rest of an s3:// URL, which is only checked.
void FuzzS3(std::string_view input) {
  thread_local AwsService s3(/*fixed_keys=*/true);
  const absl::Status url = ValidateArchiveUrl("s3://" + std::string(input));
  Require(url.ok() || absl::IsInvalidArgument(url), "a bad URL is InvalidArgument");

  s3.Play(input);
  const CancellationToken never;
  const RetryPolicy once = {never, /*attempts=*/1};
  const std::shared_ptr<Bucket> bucket = Bucket::Open("s3://bucket/prefix", "db").value();
  if (const auto part = bucket->Get("object", {{.offset = 2, .length = 4}}, once); part.ok()) {
    Require(part->unchanged_for >= absl::ZeroDuration(), "no age is negative");
  }
  const auto listing = bucket->List({}, once);
  Require(!listing.ok() || listing->size() <= input.size(), "each object is in a reply");
}

Seeds S3Seeds() {
  const std::string page =
      "\f200\r\n\r\n<ListBucketResult><Contents><Key>prefix/db/CURRENT</Key><Size>9</Size>"
      "<LastModified>2030-01-31T09:30:00.000Z</LastModified></Contents>";
  return {
      "bucket/prefix",
      "206\r\nContent-Range: bytes 2-5/9\r\nETag: \"1\"\r\nDate: Thu, 31 Jan 2030 09:30:05 GMT\r\n"
      "Last-Modified: Thu, 31 Jan 2030 09:30:00 GMT\r\n\r\n2345" +
          page + "<NextContinuationToken>next</NextContinuationToken></ListBucketResult>" + page +
          "<IsTruncated>false</IsTruncated></ListBucketResult>",
      "404\r\n\r\n<Error><Code>NoSuchKey</Code></Error>\f"
      "403\r\n\r\n<Error><Code>AccessDenied</Code><Message>no</Message></Error>"};
}

void FuzzAwsKeys(std::string_view input) {
  thread_local AwsService agent(/*fixed_keys=*/false);
  agent.Play(input);
  CancellationToken soon;  // Cuts short the pauses between tries.
  soon.At(Deadline::After(absl::Milliseconds(20)));
  const absl::StatusOr<AwsKeys> keys = AwsConfig::Load().value().key_source(soon);
  if (!keys.ok()) return;
  Require(!keys->id.empty() && !keys->secret.empty() &&
              std::ranges::all_of(keys->id + keys->session_token, absl::ascii_isprint),
          "keys are whole, and fit in a header");
}

Seeds AwsKeySeeds() {
  return {
      "200\r\n\r\n"
      R"({"AccessKeyId":"a","SecretAccessKey":"b","Token":"c","Expiration":"2030-01-31T09:30:00Z"})"};
}

class EtcdService : public grpc::CallbackGenericService {
 public:
  EtcdService() {
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address(), grpc::InsecureServerCredentials());
    server_ = builder.RegisterCallbackGenericService(this).BuildAndStart();
  }

  std::string address() const { return "unix:" + dir_ / "etcd"; }
  // Each reply follows its length.
  void Play(std::string_view input) {
    std::deque<std::string> replies;
    for (ByteReader reader(input); !reader.empty();) replies.emplace_back(reader.Bytes());
    script_.Set(std::move(replies));
  }

 private:
  struct Call : grpc::ServerGenericBidiReactor {
    explicit Call(const grpc::Slice& bytes) : reply(&bytes, 1) {
      StartWriteAndFinish(&reply, {}, grpc::Status::OK);
    }
    void OnDone() override { delete this; }

    grpc::ByteBuffer reply;
  };

  grpc::ServerGenericBidiReactor* CreateReactor(grpc::GenericCallbackServerContext*) override {
    return new Call(grpc::Slice(script_.NextOr("")));
  }

  const test::TempDir dir_;
  Script script_;
  std::unique_ptr<grpc::Server> server_;
};

// The first reply is to a read of the log's state, and the others to reads of its entries.
void FuzzEtcd(std::string_view input) {
  thread_local EtcdService etcd;
  thread_local const std::unique_ptr<EtcdLog> log =
      EtcdLog::Open({.endpoints = {etcd.address()}, .prefix = "p", .insecure = true}).value();
  etcd.Play(input);
  const absl::StatusOr<EtcdLog::State> state = log->Read({RequestId()});
  if (!state.ok() || !state->lineage) return;
  Require(!state->lineage->epochs.empty() && state->head_revision != 0, "a founded log is whole");
  const absl::StatusOr<std::string> entries = log->ReadLog(*state, /*after=*/1);
  Require(!entries.ok() || !entries->empty(), "reading the log makes progress");
}

Seeds EtcdSeeds() {
  const auto reply = [](const std::string& key, std::initializer_list<std::string> values) {
    etcd::TxnReply message;
    message.mutable_header()->set_revision(5);
    for (const std::string& value : values) {
      etcd::KeyValue& found = *message.add_answers()->mutable_found()->add_keys();
      found.set_key(key);
      found.set_mod_revision(5);
      found.set_value(value);
    }
    std::string framed;
    PutBytes(framed, message.SerializeAsString());
    return framed;
  };
  const std::string state =
      reply("p:any", {Lineage{10, {{11, 1, 1}}}.Encode(), Varints({2, 9, 600}),
                      Varints({0, 0, 0, 0}), "", Varints({2}), Varints({4}),
                      Varints({4, 1, 8, 300}) + "\6unix:a\2db", Varints({0, 10}) + "refused"});
  v1::Piece piece;
  Chunk("\5first\6second" + std::string(200, '\0')).CutPiece(0, piece);
  const auto round = [&](const std::string& index) {
    return reply("p:log/000000000000000" + index + "/0", {piece.SerializeAsString()});
  };
  return {state + round("2"), state + round("1") + round("1")};
}

const Fuzzers kFuzzers = {
    {"consul", FuzzConsul, ConsulSeeds, /*repeatable=*/false},
    {"s3", FuzzS3, S3Seeds, /*repeatable=*/false},
    {"aws_keys", FuzzAwsKeys, AwsKeySeeds, /*repeatable=*/false},
    {"etcd", FuzzEtcd, EtcdSeeds, /*repeatable=*/false},
};

}  // namespace
}  // namespace qs::internal
