#include "lib/ext/archive/aws_config.h"

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "lib/ext/archive/aws_profile.h"
#include "lib/ext/archive/command.h"
#include "lib/ext/http/json.h"
#include "lib/ext/http/xml.h"
#include "lib/util/address.h"
#include "lib/util/files.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

using Names = std::initializer_list<const char*>;

constexpr uint64_t kMaxSecretBytes = uint64_t{64} << 10;
constexpr absl::Duration kFetchTimeout = absl::Minutes(1);

// The first of the variables that is set. It is trimmed, since a secret that was read from a file
// often ends with a newline.
std::string Environment(Names names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): libcurl does too.
    if (value != nullptr && *value != 0) return std::string(absl::StripAsciiWhitespace(value));
  }
  return "";
}

std::string Setting(const AwsSettings& settings, Names names) {
  for (const char* name : names) {
    const auto found = settings.find(name);
    if (found != settings.end() && !found->second.empty()) return found->second;
  }
  return "";
}

// Null unless it is like "https://host:9000/path".
std::optional<Address> HostOf(absl::string_view url) {
  if (!absl::ConsumePrefix(&url, "https://") && !absl::ConsumePrefix(&url, "http://")) return {};
  const std::string authority(url.substr(0, url.find('/')));
  for (const char* port : {"", ":0"}) {
    const absl::StatusOr<Address> address = Address::Parse(authority + port);
    if (address.ok() && !address->is_unix()) return *address;
  }
  return {};
}

struct Server {
  std::string url;
  HttpOptions http;
};

Server ServerAt(std::string url, const std::string& ca_file) {
  const std::optional<Address> host = HostOf(url);
  return {std::move(url), {.ca_file = ca_file, .use_proxy = !host || !host->is_local()}};
}

absl::Status CheckSafe(const std::string& url, const char* variable) {
  if (IsSafeForSecrets(url)) return absl::OkStatus();
  return absl::InvalidArgumentError(fmt::format(
      "{} carries secrets, so it must be https://HOST, or http:// to a loopback or link-local "
      "address",
      variable));
}

// Keys and tokens go into HTTP headers, which a line break would split.
bool IsPrintable(const std::string& text) { return std::ranges::all_of(text, absl::ascii_isprint); }

absl::StatusOr<AwsKeys> Checked(AwsKeys keys, const std::string& expires = "") {
  if (keys.id.empty() || keys.secret.empty()) {
    return absl::FailedPreconditionError("the access key's id or its secret is missing");
  }
  if (!IsPrintable(keys.id + keys.secret + keys.session_token)) {
    return absl::FailedPreconditionError("a key has a character that is not printable ASCII");
  }
  if (!expires.empty() && !absl::ParseTime(absl::RFC3339_full, expires, &keys.expires, nullptr)) {
    return absl::FailedPreconditionError("the expiration is no RFC 3339 time: " + Quote(expires));
  }
  return keys;
}

absl::StatusOr<AwsKeys> KeysOfJson(const std::string& text, const char* token_member) {
  const Json json = ParseJson(text);
  if (!json.has_struct_value()) return absl::FailedPreconditionError("it gave no JSON object");
  const auto member = [&json](const char* name) { return Member(json, name).string_value(); };
  return Checked({member("AccessKeyId"), member("SecretAccessKey"), member(token_member)},
                 member("Expiration"));
}

// Read for each use, since it is replaced before it expires.
absl::StatusOr<std::string> ReadToken(const std::string& path) {
  QS_ASSIGN_OR_RETURN(std::string token, ReadFilePrefix(path, kMaxSecretBytes));
  absl::StripAsciiWhitespace(&token);
  return token;
}

absl::StatusOr<std::string> Ask(const Server& server, HttpCall call,
                                const CancellationToken& cancellation) {
  call.url = server.url;
  call.max_reply_bytes = kMaxSecretBytes;
  QS_ASSIGN_OR_RETURN(
      HttpReply reply,
      HttpClient(server.http).Send(call, {cancellation, 4, Deadline::After(kFetchTimeout)}));
  if (reply.status == 200) return std::move(reply.body);
  const std::string code = XmlElement(reply.body, "Code");
  return absl::Status(
      reply.transient() ? absl::StatusCode::kUnavailable : absl::StatusCode::kPermissionDenied,
      fmt::format(
          "it answered {} {}", reply.status,
          Quote(code.empty() ? reply.body : code + ": " + XmlElement(reply.body, "Message"))));
}

// Adds the source's name to its errors. It also turns NotFound into PermissionDenied, or a missing
// token file would look like a missing object.
AwsKeySource Named(std::string name, AwsKeySource source) {
  return [name = std::move(name), source = std::move(source)](
             const CancellationToken& cancellation) -> absl::StatusOr<AwsKeys> {
    absl::StatusOr<AwsKeys> keys = source(cancellation);
    if (keys.ok()) return keys;
    const bool keeps_code = absl::IsUnavailable(keys.status()) || absl::IsCancelled(keys.status());
    return absl::Status(
        keeps_code ? keys.status().code() : absl::StatusCode::kPermissionDenied,
        Message(Annotate(keys.status(), "cannot get AWS credentials from " + name)));
  };
}

struct WebIdentity {
  std::string token_file;
  std::string role;
  std::string session;
};

absl::StatusOr<AwsKeySource> FromWebIdentity(const WebIdentity& identity, const Server& sts) {
  if (identity.role.empty()) {
    return absl::FailedPreconditionError("a web identity token needs AWS_ROLE_ARN or role_arn");
  }
  QS_RETURN_IF_ERROR(CheckSafe(sts.url, "AWS_ENDPOINT_URL_STS"));
  return Named(
      "STS at " + sts.url,
      [identity, sts](const CancellationToken& cancellation) -> absl::StatusOr<AwsKeys> {
        QS_ASSIGN_OR_RETURN(const std::string token, ReadToken(identity.token_file));
        const std::string form = fmt::format(
            "Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleArn={}&RoleSessionName={}"
            "&WebIdentityToken={}",
            UrlEscape(identity.role), UrlEscape(identity.session.empty() ? "qs" : identity.session),
            UrlEscape(token));
        QS_ASSIGN_OR_RETURN(const std::string xml,
                            Ask(sts, {.method = "POST", .body = form}, cancellation));
        return Checked({XmlElement(xml, "AccessKeyId"), XmlElement(xml, "SecretAccessKey"),
                        XmlElement(xml, "SessionToken")},
                       XmlElement(xml, "Expiration"));
      });
}

absl::StatusOr<AwsKeySource> FromContainer(const std::string& ca_file) {
  constexpr const char* kVariable = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
  const Server agent{Environment({kVariable}), {.ca_file = ca_file}};
  if (agent.url.empty()) return nullptr;
  QS_RETURN_IF_ERROR(CheckSafe(agent.url, kVariable));
  const std::string token_file = Environment({"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"});
  const std::string fixed_token = Environment({"AWS_CONTAINER_AUTHORIZATION_TOKEN"});
  return Named(kVariable, [=](const CancellationToken& cancellation) -> absl::StatusOr<AwsKeys> {
    QS_ASSIGN_OR_RETURN(const std::string token, token_file.empty()
                                                     ? absl::StatusOr<std::string>(fixed_token)
                                                     : ReadToken(token_file));
    if (!IsPrintable(token)) return absl::InvalidArgumentError("its token is not one line of text");
    HttpCall call;
    if (!token.empty()) call.headers = {"Authorization: " + token};
    QS_ASSIGN_OR_RETURN(const std::string json, Ask(agent, std::move(call), cancellation));
    return KeysOfJson(json, "Token");
  });
}

absl::StatusOr<AwsKeys> KeysOfProfile(const AwsSettings& settings) {
  return Checked({Setting(settings, {"aws_access_key_id"}),
                  Setting(settings, {"aws_secret_access_key"}),
                  Setting(settings, {"aws_session_token"})});
}

// Null if the profile says nothing of credentials.
absl::StatusOr<AwsKeySource> FromProfile(const AwsProfile& profile, const AwsSettings& settings,
                                         const Server& sts) {
  const std::string name = "the profile " + Quote(profile.name);
  const std::string role = Setting(settings, {"role_arn"});
  if (const std::string file = Setting(settings, {"web_identity_token_file"}); !file.empty()) {
    return FromWebIdentity({file, role, Setting(settings, {"role_session_name"})}, sts);
  }
  // Going on to another source would act as someone other than the profile means.
  const auto unsupported = [&name](const char* what) {
    return absl::FailedPreconditionError(fmt::format(
        "{} uses {}, which qs cannot; use another profile, with credential_process = aws configure "
        "export-credentials --profile NAME",
        name, what));
  };
  if (!role.empty()) return unsupported("role_arn without a web identity");
  if (!Setting(settings, {"aws_access_key_id", "aws_secret_access_key"}).empty()) {
    QS_RETURN_IF_ERROR(Annotate(KeysOfProfile(settings).status(), name));
    return Named(name,
                 [profile](const CancellationToken& /*cancellation*/) -> absl::StatusOr<AwsKeys> {
                   QS_ASSIGN_OR_RETURN(const AwsSettings now, profile.Load());
                   return KeysOfProfile(now);
                 });
  }
  if (const std::string command = Setting(settings, {"credential_process"}); !command.empty()) {
    return Named("the credential_process of " + name,
                 [command](const CancellationToken& cancellation) -> absl::StatusOr<AwsKeys> {
                   QS_ASSIGN_OR_RETURN(
                       const std::string json,
                       RunCommand(command, {cancellation, 1, Deadline::After(kFetchTimeout)}));
                   return KeysOfJson(json, "SessionToken");
                 });
  }
  if (!Setting(settings, {"sso_session", "sso_start_url"}).empty()) return unsupported("SSO");
  return nullptr;
}

AwsProfile ChosenProfile() {
  const std::string home = Environment({"HOME"});
  const auto path = [&home](const char* variable, const char* name) {
    const std::string given = Environment({variable});
    if (given.empty()) return home.empty() ? "" : home + "/.aws/" + name;
    return given.starts_with("~/") ? home + given.substr(1) : given;
  };
  const std::string name = Environment({"AWS_PROFILE"});
  return {name.empty() ? "default" : name, path("AWS_CONFIG_FILE", "config"),
          path("AWS_SHARED_CREDENTIALS_FILE", "credentials")};
}

absl::StatusOr<AwsKeySource> FindKeySource(const AwsProfile& profile, const AwsSettings& settings,
                                           const Server& sts) {
  if (const std::string file = Environment({"AWS_WEB_IDENTITY_TOKEN_FILE"}); !file.empty()) {
    return FromWebIdentity(
        {file, Environment({"AWS_ROLE_ARN"}), Environment({"AWS_ROLE_SESSION_NAME"})}, sts);
  }
  QS_ASSIGN_OR_RETURN(AwsKeySource source, FromProfile(profile, settings, sts));
  if (source) return source;
  QS_ASSIGN_OR_RETURN(source, FromContainer(sts.http.ca_file));
  if (source) return source;
  return absl::FailedPreconditionError(
      fmt::format("an s3:// archive needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                  "AWS_WEB_IDENTITY_TOKEN_FILE, credentials in the profile {} or "
                  "AWS_CONTAINER_CREDENTIALS_FULL_URI; qs asks no metadata service by itself",
                  Quote(profile.name)));
}

}  // namespace

absl::StatusOr<AwsConfig> AwsConfig::Load() {
  AwsConfig config;
  const AwsKeys keys{Environment({"AWS_ACCESS_KEY_ID"}), Environment({"AWS_SECRET_ACCESS_KEY"}),
                     Environment({"AWS_SESSION_TOKEN"})};
  const AwsProfile profile = ChosenProfile();
  AwsSettings settings;
  if (keys.id.empty() && keys.secret.empty()) {
    QS_ASSIGN_OR_RETURN(settings, profile.Load());
    if (settings.empty() && profile.name != "default") {
      return absl::FailedPreconditionError(
          fmt::format("AWS_PROFILE names {}, which is in neither {} nor {}", Quote(profile.name),
                      Quote(profile.credentials_file), Quote(profile.config_file)));
    }
  } else {
    // No file is read then, so that a profile meant for other keys cannot redirect these.
    const absl::StatusOr<AwsKeys> checked = Checked(keys);
    QS_RETURN_IF_ERROR(Annotate(
        checked.status(), "an s3:// archive needs AWS_ACCESS_KEY_ID with AWS_SECRET_ACCESS_KEY"));
    config.fixed_keys = keys;
  }
  const auto option = [&settings](Names variables, Names names) {
    const std::string value = Environment(variables);
    return value.empty() ? Setting(settings, names) : value;
  };

  config.region = option({"AWS_REGION", "AWS_DEFAULT_REGION"}, {"region"});
  if (config.region.empty()) config.region = "us-east-1";
  if (!std::ranges::all_of(config.region,
                           [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_'; })) {
    return absl::InvalidArgumentError("AWS_REGION is not a region: " + Quote(config.region));
  }
  const std::string ca_file = option({"AWS_CA_BUNDLE"}, {"ca_bundle"});
  const std::string s3 =
      option({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, {"s3.endpoint_url", "endpoint_url"});
  if (!s3.empty() && !HostOf(s3)) {
    return absl::InvalidArgumentError(
        "AWS_ENDPOINT_URL must be http://HOST[:PORT] or https://HOST[:PORT]");
  }
  config.s3_endpoint = s3.substr(0, s3.find_last_not_of('/') + 1);
  config.s3_http = ServerAt(s3, ca_file).http;
  if (config.fixed_keys) return config;

  std::string sts =
      option({"AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL"}, {"sts.endpoint_url", "endpoint_url"});
  if (sts.empty()) sts = "https://" + AwsHost("sts", config.region);
  QS_ASSIGN_OR_RETURN(config.key_source, FindKeySource(profile, settings, ServerAt(sts, ca_file)));
  return config;
}

std::string AwsHost(const std::string& service, const std::string& region) {
  return fmt::format("{}.{}.amazonaws.com{}", service, region,
                     region.starts_with("cn-") ? ".cn" : "");
}

bool IsSafeForSecrets(const std::string& url) {
  const std::optional<Address> host = HostOf(url);
  // Containers' agents listen on link-local addresses, or in IPv6 on a private range of Amazon's.
  return host && (url.starts_with("https://") || host->is_local() ||
                  (host->is_ip() && (host->host.starts_with("169.254.") ||
                                     absl::StartsWithIgnoreCase(host->host, "[fd00:ec2:"))));
}

}  // namespace qs::internal
