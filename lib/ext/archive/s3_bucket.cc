#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <initializer_list>

#include <pugixml.hpp>
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "lib/ext/archive/aws_credentials.h"
#include "lib/ext/archive/bucket.h"
#include "lib/ext/http/xml.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// Empty if OpenSSL's configuration forbids the algorithm.
std::string DigestOf(std::string_view bytes, const EVP_MD* algorithm) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest = {};
  unsigned size = 0;
  if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), &size, algorithm, nullptr) != 1)
    return "";
  return {reinterpret_cast<const char*>(digest.data()), size};
}

// Object Lock refuses a write without one. Every server knows MD5, but FIPS mode lacks it.
std::string ChecksumHeader(std::string_view bytes) {
  const std::string md5 = DigestOf(bytes, EVP_md5());
  return md5.empty() ? "x-amz-checksum-sha256: " + absl::Base64Escape(DigestOf(bytes, EVP_sha256()))
                     : "Content-MD5: " + absl::Base64Escape(md5);
}

bool HasCode(const HttpReply& reply, std::initializer_list<std::string_view> codes) {
  return reply.status / 100 != 2 && std::ranges::count(codes, XmlElement(reply.body, "Code")) > 0;
}

bool RefusesKeys(const HttpReply& reply) {
  return HasCode(reply, {"ExpiredToken", "InvalidToken", "TokenRefreshRequired",
                         "InvalidAccessKeyId", "SignatureDoesNotMatch"});
}

absl::Status ToStatus(const HttpReply& reply, std::string_view permission) {
  using enum absl::StatusCode;
  if (reply.status / 100 == 2) return absl::OkStatus();
  absl::StatusCode code = kFailedPrecondition;
  // These have the status 400, but only say that the request's body was slow or spoilt on its way.
  if (reply.transient() || HasCode(reply, {"RequestTimeout", "IncompleteBody", "BadDigest",
                                           "XAmzContentSHA256Mismatch"})) {
    code = kUnavailable;
  }
  if (reply.status == 401 || reply.status == 403) code = kPermissionDenied;
  if (reply.status == 409 || reply.status == 412) code = kAborted;
  if (reply.status == 416) code = kDataLoss;
  if (reply.status == 404 && HasCode(reply, {"NoSuchKey"})) code = kNotFound;
  std::string message =
      fmt::format("the bucket answered {} {}", reply.status,
                  Quote(XmlElement(reply.body, "Code") + ": " + XmlElement(reply.body, "Message")));
  if (reply.status == 403 && HasCode(reply, {"AccessDenied", ""})) {
    message += fmt::format("; this needs the permission {}", permission);
  }
  return {code, message};
}

class S3Bucket final : public Bucket {
 public:
  S3Bucket(const AwsConfig& config, std::string root, std::string folder)
      : http_(config.s3_http),
        credentials_(config),
        region_(config.region),
        root_(std::move(root)),
        folder_(std::move(folder)) {}

  absl::StatusOr<Object> Get(const std::string& name, std::optional<Range> range,
                             const RetryPolicy& retry) override {
    HttpCall call{.url = UrlOf(name)};
    if (range) {
      call.headers = {
          fmt::format("Range: bytes={}-{}", range->offset, range->offset + range->length - 1)};
      call.max_reply_bytes = range->length;
    }
    QS_ASSIGN_OR_RETURN(
        HttpReply reply,
        Send(std::move(call), "s3:GetObject, and s3:ListBucket if the object is missing", retry));
    uint64_t size = reply.body.size();
    const std::string part = reply.Header("content-range");
    const uint64_t offset = range ? range->offset : 0;
    if (reply.status == 206 ? !part.starts_with(fmt::format("bytes {}-", offset)) ||
                                  !absl::SimpleAtoi(part.substr(part.find('/') + 1), &size)
                            : offset != 0) {
      return absl::DataLossError("the bucket sent another range than was asked for");
    }
    const std::string version = reply.Header("x-amz-version-id");
    return Object{std::move(reply.body),   size,
                  reply.Header("etag"),    reply.UnchangedFor(),
                  reply.UnchangedAtMost(), version == "null" ? "" : version};
  }

  absl::Status Put(const std::string& name, std::string_view bytes,
                   const std::optional<std::string>& replaces, const RetryPolicy& retry) override {
    HttpCall call{"PUT",
                  UrlOf(name),
                  {"Content-Type: application/octet-stream", ChecksumHeader(bytes)},
                  bytes};
    if (replaces) {
      call.headers.push_back(replaces->empty() ? "If-None-Match: *" : "If-Match: " + *replaces);
    }
    const absl::Status status = Send(std::move(call), "s3:PutObject", retry).status();
    // That is how S3 fails If-Match on a deleted object.
    return absl::IsNotFound(status) ? absl::AbortedError(status.message()) : status;
  }

  absl::Status Delete(const std::string& name, const RetryPolicy& retry) override {
    return Send({"DELETE", UrlOf(name)}, "s3:DeleteObject", retry).status();
  }

  absl::Status DeleteVersion(const std::string& name, const Object& replaced,
                             const RetryPolicy& retry) override {
    const std::string url = UrlOf(name) + "?versionId=" + UrlEscape(replaced.version);
    // A server that names versions but ignores them in requests would delete the object itself.
    if (!knows_versions_) {
      QS_ASSIGN_OR_RETURN(const HttpReply old, Send({.url = url}, "s3:GetObjectVersion", retry));
      if (old.body != replaced.bytes) return absl::UnimplementedError("it ignores versions");
      knows_versions_ = true;
    }
    return Send({"DELETE", url}, "s3:DeleteObjectVersion", retry).status();
  }

  absl::StatusOr<std::vector<Listed>> List(const Names& names, const RetryPolicy& retry) override {
    std::vector<Listed> all;
    for (std::string token;;) {
      // Sorted, since libcurl signs the query as it stands.
      const std::string url = fmt::format(
          "{}?{}{}list-type=2&prefix={}{}", root_,
          token.empty() ? "" : "continuation-token=" + UrlEscape(token) + "&",
          names.nested ? "" : "delimiter=%2F&", UrlEscape(folder_ + names.prefix),
          names.after.empty() ? "" : "&start-after=" + UrlEscape(folder_ + names.after));
      QS_ASSIGN_OR_RETURN(const HttpReply reply, Send({.url = url}, "s3:ListBucket", retry));
      pugi::xml_document document;
      bool intact = document.load_buffer(reply.body.data(), reply.body.size(),
                                         pugi::parse_default | pugi::parse_trim_pcdata);
      const pugi::xml_node page = document.child("ListBucketResult");
      for (const pugi::xml_node item : page.children("Contents")) {
        Listed& listed = all.emplace_back(Listed{NameOf(item.child_value("Key")), {}});
        intact &= absl::ParseTime(absl::RFC3339_full, item.child_value("LastModified"),
                                  &listed.modified, nullptr) &&
                  absl::SimpleAtoi(item.child_value("Size"), &listed.size);
      }
      if (intact && page.child_value("IsTruncated") == std::string_view("false")) return all;
      const std::string next = page.child_value("NextContinuationToken");
      if (!intact || next.empty() || std::exchange(token, next) == next) {
        return absl::DataLossError("the bucket sent a damaged listing");
      }
    }
  }

 private:
  // Strips the folder by counting slashes, since not every character of its name survives in XML.
  std::string NameOf(const std::string& key) const {
    const int depth = static_cast<int>(std::ranges::count(folder_, '/'));
    const std::vector<std::string> parts = absl::StrSplit(key, absl::MaxSplits('/', depth));
    return parts.back();
  }

  std::string UrlOf(const std::string& name) const {
    return root_ + absl::StrReplaceAll(UrlEscape(folder_ + name), {{"%2F", "/"}});
  }

  absl::StatusOr<HttpReply> Send(HttpCall call, std::string_view permission,
                                 const RetryPolicy& retry) {
    call.region = region_;
    call.headers.push_back("x-amz-content-sha256: " +
                           absl::BytesToHexString(DigestOf(call.body.value_or(""), EVP_sha256())));
    for (Retries retries(retry);;) {
      absl::StatusOr<HttpReply> reply = SignAndSend(call, {retry.cancellation, 1, retry.deadline});
      const absl::Status status = reply.ok() ? ToStatus(*reply, permission) : reply.status();
      if (status.ok()) return reply;
      const bool transient = absl::IsUnavailable(status) ||
                             (reply.ok() && RefusesKeys(*reply) && credentials_.NoteRefused());
      if (!transient || !retries.Pause()) return status;
    }
  }

  absl::StatusOr<HttpReply> SignAndSend(HttpCall call, const RetryPolicy& retry) {
    QS_ASSIGN_OR_RETURN(AwsKeys keys, credentials_.Get(retry));
    call.access_key = std::move(keys.id);
    call.secret_key = std::move(keys.secret);
    if (!keys.session_token.empty())
      call.headers.push_back("x-amz-security-token: " + keys.session_token);
    absl::StatusOr<HttpReply> reply = http_.Send(call, retry);
    QS_RETURN_IF_ERROR(Annotate(reply.status(), root_));
    return reply;
  }

  HttpClient http_;
  AwsCredentials credentials_;
  const std::string region_;
  const std::string root_;  // The bucket's URL, with a slash at the end.
  const std::string folder_;
  std::atomic<bool> knows_versions_ = false;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Bucket>> OpenS3Bucket(const std::string& bucket,
                                                     std::string folder) {
  QS_ASSIGN_OR_RETURN(const AwsConfig config, AwsConfig::Load());
  const std::string amazon = AwsHost("s3", config.region);
  std::string root;
  if (!config.s3_endpoint.empty()) {
    root = fmt::format("{}/{}/", config.s3_endpoint, bucket);
  } else if (absl::StrContains(bucket, '.')) {  // Amazon's certificate covers one label only.
    root = fmt::format("https://{}/{}/", amazon, bucket);
  } else {
    root = fmt::format("https://{}.{}/", bucket, amazon);
  }
  return std::make_shared<S3Bucket>(config, std::move(root), std::move(folder));
}

}  // namespace qs::internal
