// What the program's HTTP and Redis clients send.
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "http/message.h"
#include "http/session.h"
#include "lib/util/descriptor.h"
#include "net/server.h"
#include "qs/store.h"
#include "resp/glob.h"
#include "resp/parser.h"
#include "resp/session.h"
#include "serve/batch_json.h"
#include "serve/data_routes.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/support/data.h"
#include "tests/support/files.h"
#include "util/text.h"

namespace qs::internal {
namespace {

using program::ParseCommand;
using program::Parsed;
using Words = std::vector<std::string_view>;

constexpr size_t kMaxBytes = 512;

// However the bytes of a command are split between packets, the server must wait for the rest.
void CheckPrefixes(std::string_view command) {
  for (size_t size = 0; size < command.size(); ++size) {
    const std::string prefix(command.substr(0, size));  // So that ASan sees a read past its end.
    Words words;
    const Parsed parsed = ParseCommand(prefix, kMaxBytes, words);
    Require(parsed.state == Parsed::kIncomplete && words.empty(), "a prefix is incomplete");
    Require(parsed.bytes > size && parsed.bytes <= command.size(), "its bound is a true one");
  }
}

void CheckEncoding(const Words& words) {
  std::string encoded = "*" + std::to_string(words.size()) + "\r\n";
  for (const std::string_view word : words) {
    encoded.append("$" + std::to_string(word.size()) + "\r\n").append(word).append("\r\n");
  }
  Words again;
  const Parsed parsed = ParseCommand(encoded, encoded.size(), again);
  Require(parsed.state == Parsed::kComplete && parsed.bytes == encoded.size() && again == words,
          "a command survives encoding");
}

void FuzzResp(std::string_view input) {
  while (true) {
    Words words;
    const Parsed parsed = ParseCommand(input, kMaxBytes, words);
    Require(parsed.bytes <= kMaxBytes, "no command passes the limit");
    if (parsed.state != Parsed::kComplete) {
      return Require(
          words.empty() && (parsed.state == Parsed::kMalformed ? !parsed.error.empty()
                                                               : parsed.bytes > input.size()),
          "it says what is wrong or missing");
    }
    Require(parsed.bytes > 0 && parsed.bytes <= input.size(), "a command lies within the input");
    CheckPrefixes(input.substr(0, parsed.bytes));
    CheckEncoding(words);
    for (size_t i = 1; i < words.size(); ++i) {
      Require(!program::GlobMatches(words[i - 1], words[i]) ||
                  words[i].starts_with(program::GlobPrefix(words[i - 1])),
              "a match starts with the pattern's prefix");
    }
    input.remove_prefix(parsed.bytes);
  }
}

Seeds RespSeeds() {
  return {
      "*2\r\n$3\r\nGET\r\n$1\r\na\r\n*0\r\nMGET a*[^b-d]\\? ax?\r\n",
      "HELLO 3 AUTH default token SETNAME me\r\nSELECT 0\r\nCLIENT SETINFO LIB-NAME x\r\nINFO\r\n",
      "SCAN 0 MATCH p/* COUNT 1 TYPE string\r\nKEYS *\r\nDBSIZE\r\nCOMMAND DOCS\r\n",
      "MULTI\r\nEXISTS a b\r\nSTRLEN zstd\r\nGETRANGE zstd 1 -2\r\nTTL lease\r\nEXEC\r\nQUIT\r\n",
  };
}

// The input is tried as a request's target, and as each header that has a syntax.
void FuzzUrl(std::string_view input) {
  program::HttpRequest request;
  const absl::Status parsed = request.SetTarget(input);
  Require(parsed.ok() || absl::IsInvalidArgument(parsed), "a bad target is InvalidArgument");
  const std::string encoded = program::PercentEncode(input);
  Require(request.SetTarget("/" + encoded + "?key=" + encoded).ok() &&
              request.path.substr(1) == input && request.Parameter("key") == input,
          "any bytes survive a URL");

  const std::string value = "0123456789";
  for (const char* header : {"Range", "If-Match", "If-None-Match"}) {
    request.headers.Clear();
    request.headers.Add(header, input);
    program::HttpResponse response = program::BinaryResponse(value);
    program::ApplyConditionsAndRange(request, "\"7\"", response);
    if (response.status == 200) Require(response.body == value, "a 200 has the whole value");
    if (response.status != 206) continue;
    const program::ByteRange range = program::ParseRange(input, value.size()).value();
    Require(range.end <= value.size() && response.body.size() == range.end - range.begin,
            "a range lies within the value");
  }
}

Seeds UrlSeeds() {
  return {"http://host/v1/kv/a%2Fb?db=x+y&max_age=1s", "bytes=2-5", "bytes=-3", "bytes=8-",
          R"(W/"7", "8";q=0.5, *)"};
}

void FuzzBatch(std::string_view input) {
  const absl::StatusOr<Batch> batch = program::ParseBatchJson(input);
  if (!batch.ok()) return Require(absl::IsInvalidArgument(batch.status()), "it is InvalidArgument");
  Require(!batch->operations().empty() || !batch->prefix_deletes().empty(),
          "a batch does something");
  for (const Batch::PrefixDelete& removal : batch->prefix_deletes()) {
    Require(!removal.prefix.empty(), "a batch cannot delete every key");
  }
}

Seeds BatchSeeds() {
  return {R"({"operations":[{"op":"put","key":"a","value_base64":"MQ==","ttl":"1h"}]})",
          R"({"message":"why","operations":[{"op":"delete","key_base64":"YQ=="}],)"
          R"("conditions":[{"key":"a","index":1},{"prefix":"p/","unchanged_since":1}]})",
          R"({"operations":[{"op":"delete_prefix","prefix":"p/"}]})"};
}

// A root behind the program's two front ends, on sockets in its temporary directory.
class ServedRoot {
 public:
  ServedRoot() {
    Batch batch = Batch().Put("a", "1").Put("p/a", "").Put("p/b", "2");
    batch.Put("zstd", test::Text(5000, 1)).Put("lease", "3", absl::Hours(1));
    Require(store_->Write(batch).ok(), "the root takes the write");
    routes_.ReleaseWaiters();  // Long polls and watches then end at once.
  }
  ~ServedRoot() {
    for (program::NetServer* server : {http_.get(), resp_.get()}) {
      server->FinishShutdown(absl::Now());
    }
  }

  // Returns all that the server says before it closes the connection.
  std::string Send(std::string_view protocol, std::string_view input) const {
    sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = {}};
    (dir_ / protocol).copy(address.sun_path, sizeof(address.sun_path) - 1);
    const Descriptor client(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    Require(connect(client.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0,
            "the server still listens");
    send(client.get(), input.data(), input.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    shutdown(client.get(), SHUT_WR);
    std::string replies;
    for (std::array<char, 4096> buffer{};;) {
      const ssize_t size = read(client.get(), buffer.data(), buffer.size());
      if (size == 0 || (size < 0 && errno != EINTR)) return replies;
      if (size > 0) replies.append(buffer.data(), size);
    }
  }

 private:
  std::string AddressOf(std::string_view protocol) const { return "unix:" + dir_ / protocol; }
  std::unique_ptr<AccessPolicy> Anyone() const {
    return AccessPolicy::Open(AddressOf("http"), {}).value();
  }
  static program::Settings WithWrites() {
    program::Settings settings;
    settings.http_writes = "on";
    return settings;
  }

  const test::TempDir dir_;
  const std::unique_ptr<Store> store_ = Store::Open({.dir = dir_ / "root"}).value();
  const program::Nodes nodes_ = {{std::string(kDefaultDatabase), store_.get()}};
  program::DataRoutes routes_{nodes_, Anyone(), WithWrites(), [](auto... /*observed*/) {}};
  program::RespService service_{nodes_, {}, Anyone(), test::kPatience};
  const std::unique_ptr<program::NetServer> http_ =
      program::NetServer::Start({.listen = AddressOf("http")},
                                program::HttpSessions(routes_.handlers()))
          .value();
  const std::unique_ptr<program::NetServer> resp_ =
      program::NetServer::Start({.listen = AddressOf("resp")}, program::RespSessions(service_))
          .value();
};

const ServedRoot& Served() {
  thread_local const ServedRoot root;
  return root;
}

void FuzzHttpServer(std::string_view input) {
  const std::string replies = Served().Send("http", input);
  Require(replies.empty() || replies.starts_with("HTTP/1.1 "), "the server answers in HTTP");
}

Seeds HttpSeeds() {
  const auto request = [](const std::string& line, const std::string& rest = "\r\n") {
    return line + " HTTP/1.1\r\nHost: localhost\r\n" + rest;
  };
  Seeds seeds = {
      request("GET /v1/kv/zstd?max_age=1h",
              "Accept-Encoding: zstd\r\nIf-None-Match: \"1\"\r\n\r\n"),
      request("HEAD /v1/kv?key=a", "Range: bytes=0-0\r\nAuthorization: Bearer token\r\n\r\n"),
      request("GET /v1/scan?prefix=p/&limit=1&reverse&keys_only") +
          request("GET /v1/scan?begin=a&end=q&cursor=1:1"),
      request("GET /v1/current?after=1&generation=1-0&timeout=1s"),
      request("GET /v1/watch?prefix=p/&after=1:1:0&timeout=1s"),
      request("GET /v1/first?key0=b&key1=a&db=default"),
      request("PUT /v1/kv/b?ttl=1h&message=why",
              "Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n2\r\n0\r\n\r\n"),
      request("DELETE /v1/kv/b", "If-Match: \"2-0badf00d\"\r\nOrigin: http://localhost\r\n\r\n"),
  };
  for (const std::string& batch : BatchSeeds()) {
    seeds.push_back(request("POST /v1/batch", "Content-Type: application/json\r\nContent-Length: " +
                                                  std::to_string(batch.size()) + "\r\n\r\n" +
                                                  batch));
  }
  return seeds;
}

void FuzzRespServer(std::string_view input) {
  const std::string replies = Served().Send("resp", input);
  Require(replies.empty() || replies.ends_with("\r\n"), "every reply is whole");
}

const Fuzzers kFuzzers = {
    {"resp", FuzzResp, RespSeeds},
    {"url", FuzzUrl, UrlSeeds},
    {"batch", FuzzBatch, BatchSeeds},
    {"http_server", FuzzHttpServer, HttpSeeds, /*repeatable=*/false},
    {"resp_server", FuzzRespServer, RespSeeds, /*repeatable=*/false},
};

}  // namespace
}  // namespace qs::internal
