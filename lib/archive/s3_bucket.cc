#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <initializer_list>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lib/archive/bucket.h"
#include "lib/base/address.h"
#include "lib/base/http_client.h"
#include "lib/base/status.h"

namespace qs::internal {
namespace {

// The first that is set. A secret that was read from a file often ends with a newline.
std::string Environment(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): libcurl does too.
    if (value != nullptr && *value != 0) return std::string(absl::StripAsciiWhitespace(value));
  }
  return "";
}

std::string Sha256(std::string_view bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest = {};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

// The text of the first such element. What is read this way holds no markup and no entity.
std::string Element(absl::string_view xml, const std::string& tag) {
  const std::pair<absl::string_view, absl::string_view> halves =
      absl::StrSplit(xml, absl::MaxSplits("<" + tag + ">", 1));
  return std::string(halves.second.substr(0, halves.second.find('<')));
}

absl::Status ToStatus(const HttpReply& reply) {
  using enum absl::StatusCode;
  if (reply.status / 100 == 2) return absl::OkStatus();
  const std::string error = Element(reply.body, "Code");
  absl::StatusCode code = kFailedPrecondition;
  if (reply.transient()) code = kUnavailable;
  if (reply.status == 401 || reply.status == 403) code = kPermissionDenied;
  if (reply.status == 409 || reply.status == 412) code = kAborted;
  if (reply.status == 416) code = kDataLoss;
  if (reply.status == 404 && error == "NoSuchKey") code = kNotFound;
  return {code, fmt::format("the bucket answered {} {}", reply.status,
                            Quote(error + ": " + Element(reply.body, "Message")))};
}

class S3Bucket final : public Bucket {
 public:
  S3Bucket(HttpOptions options, std::string root, std::string folder)
      : http_(std::move(options)), root_(std::move(root)), folder_(std::move(folder)) {}

  absl::StatusOr<Object> Get(const std::string& name, std::optional<Range> range,
                             const Patience& patience) override {
    HttpCall call{.url = UrlOf(name)};
    if (range) {
      call.headers = {
          fmt::format("Range: bytes={}-{}", range->offset, range->offset + range->length - 1)};
      call.max_reply_bytes = range->length;
    }
    QS_ASSIGN_OR_RETURN(HttpReply reply, Send(std::move(call), patience));
    uint64_t size = reply.body.size();
    const std::string part = reply.Header("content-range");
    const uint64_t offset = range ? range->offset : 0;
    if (reply.status == 206 ? !part.starts_with(fmt::format("bytes {}-", offset)) ||
                                  !absl::SimpleAtoi(part.substr(part.find('/') + 1), &size)
                            : offset != 0) {
      return absl::DataLossError("the bucket sent another range than was asked for");
    }
    return Object{std::move(reply.body), size, reply.Header("etag"), reply.UnchangedFor()};
  }

  absl::Status Put(const std::string& name, std::string_view bytes,
                   const std::optional<std::string>& replaces, const Patience& patience) override {
    HttpCall call{"PUT", UrlOf(name), {"Content-Type: application/octet-stream"}, bytes};
    if (replaces) {
      call.headers.push_back(replaces->empty() ? "If-None-Match: *" : "If-Match: " + *replaces);
    }
    return Send(std::move(call), patience).status();
  }

  absl::Status Delete(const std::string& name, const Patience& patience) override {
    return Send({"DELETE", UrlOf(name)}, patience).status();
  }

  absl::StatusOr<std::vector<Listed>> List(const Names& names, const Patience& patience) override {
    std::vector<Listed> all;
    for (std::string token;;) {
      // Sorted, since libcurl signs the query as it stands.
      const std::string url = fmt::format(
          "{}?{}delimiter=%2F&list-type=2&prefix={}{}", root_,
          token.empty() ? "" : "continuation-token=" + UrlEscape(token) + "&",
          UrlEscape(folder_ + names.prefix),
          names.after.empty() ? "" : "&start-after=" + UrlEscape(folder_ + names.after));
      QS_ASSIGN_OR_RETURN(const HttpReply reply, Send({.url = url}, patience));
      const std::vector<absl::string_view> items = absl::StrSplit(reply.body, "<Contents>");
      bool intact = absl::StrContains(reply.body, "</ListBucketResult>");
      for (size_t i = 1; i < items.size(); ++i) {
        const std::string key = Element(items[i], "Key");
        Listed& listed = all.emplace_back(Listed{key.substr(key.rfind('/') + 1), {}});
        intact &= absl::ParseTime(absl::RFC3339_full, Element(items[i], "LastModified"),
                                  &listed.modified, nullptr) &&
                  absl::SimpleAtoi(Element(items[i], "Size"), &listed.size);
      }
      if (intact && Element(reply.body, "IsTruncated") == "false") return all;
      const std::string next = Element(reply.body, "NextContinuationToken");
      if (!intact || next.empty() || std::exchange(token, next) == next) {
        return absl::DataLossError("the bucket sent a damaged listing");
      }
    }
  }

 private:
  std::string UrlOf(const std::string& name) const {
    return root_ + absl::StrReplaceAll(UrlEscape(folder_ + name), {{"%2F", "/"}});
  }

  absl::StatusOr<HttpReply> Send(HttpCall call, const Patience& patience) {
    call.headers.push_back("x-amz-content-sha256: " + Sha256(call.body.value_or("")));
    if (!session_token_.empty()) call.headers.push_back("x-amz-security-token: " + session_token_);
    absl::StatusOr<HttpReply> reply = http_.Send(call, patience);
    QS_RETURN_IF_ERROR(reply.ok() ? ToStatus(*reply) : Annotate(reply.status(), root_));
    return reply;
  }

  HttpClient http_;
  const std::string root_;  // The bucket's URL, with a slash at the end.
  const std::string folder_;
  const std::string session_token_ = Environment({"AWS_SESSION_TOKEN"});
};

// The host of an endpoint such as "https://host:9000".
absl::StatusOr<Address> EndpointAddress(absl::string_view endpoint) {
  if (absl::ConsumePrefix(&endpoint, "https://") || absl::ConsumePrefix(&endpoint, "http://")) {
    const std::string authority(endpoint.substr(0, endpoint.find('/')));
    for (const char* port : {"", ":0"}) {
      absl::StatusOr<Address> address = Address::Parse(authority + port);
      if (address.ok() && !address->is_unix()) return address;
    }
  }
  return absl::InvalidArgumentError(
      "AWS_ENDPOINT_URL must be http://HOST[:PORT] or https://HOST[:PORT]");
}

}  // namespace

absl::StatusOr<std::shared_ptr<Bucket>> OpenS3Bucket(const std::string& bucket,
                                                     std::string folder) {
  HttpOptions options{.ca_file = Environment({"AWS_CA_BUNDLE"}),
                      .use_proxy = true,
                      .region = Environment({"AWS_REGION", "AWS_DEFAULT_REGION"}),
                      .access_key = Environment({"AWS_ACCESS_KEY_ID"}),
                      .secret_key = Environment({"AWS_SECRET_ACCESS_KEY"})};
  if (options.access_key.empty() || options.secret_key.empty()) {
    return absl::FailedPreconditionError(
        "an s3:// archive needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the environment");
  }
  if (options.region.empty()) options.region = "us-east-1";
  if (!std::ranges::all_of(options.region,
                           [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_'; })) {
    return absl::InvalidArgumentError("AWS_REGION is not a region: " + Quote(options.region));
  }

  const std::string endpoint = Environment({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"});
  std::string root;
  if (!endpoint.empty()) {
    QS_ASSIGN_OR_RETURN(const Address address, EndpointAddress(endpoint));
    options.use_proxy = !address.is_local();
    root = fmt::format("{}/{}/", endpoint.substr(0, endpoint.find_last_not_of('/') + 1), bucket);
  } else if (absl::StrContains(bucket, '.')) {  // Amazon's certificate covers one label only.
    root = fmt::format("https://s3.{}.amazonaws.com/{}/", options.region, bucket);
  } else {
    root = fmt::format("https://{}.s3.{}.amazonaws.com/", bucket, options.region);
  }
  return std::make_shared<S3Bucket>(std::move(options), std::move(root), std::move(folder));
}

}  // namespace qs::internal
