#include "cli/command_line.h"

#include <algorithm>
#include <iostream>
#include <utility>

#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

absl::Status CompleteTarget(const CLI::App& command, Target& target) {
  if (target.dir.empty() && target.server.empty()) {
    return Invalid("say where the database is, with --dir DIR{}",
                   command.get_option_no_throw("--server") != nullptr ? " or --server ADDR" : "");
  }
  if (!target.dir.empty() && !target.server.empty()) {
    return Invalid("QS_DIR and QS_SERVER are both set; choose with --dir or --server");
  }
  target.db_given = command.count("--db") > 0;
  return Within("--db", ValidateDatabaseName(target.db));
}

}  // namespace

CommandLine::CommandLine() {
  // With -h as a flag, a key such as -host would ask for help.
  app_.set_help_flag("--help", "Print this help");
  app_.set_version_flag("--version", "qs " QS_VERSION);
  app_.require_subcommand(0, 1);
  app_.formatter(std::make_shared<HelpFormatter>());
  app_.footer(
      "Example:\n  qs put --dir data greeting hello\n  qs get --dir data greeting\n\n"
      "Exits with 0 for success, 1 for an absent key or a difference, and 2 for an error.");
}

CLI::App& CommandLine::Add(const std::string& name, const std::string& summary,
                           const std::string& example) {
  return *app_.add_subcommand(name, summary)->footer("Example:\n  " + example);
}

void CommandLine::BindTarget(CLI::App& command, std::function<Outcome(const Target&)> run) {
  BindAction(command, [this, &command, run = std::move(run)]() -> Outcome {
    QS_RETURN_IF_ERROR(CompleteTarget(command, target_));
    return run(target_);
  });
}

void CommandLine::BindAction(const CLI::App& command, std::function<Outcome()> run) {
  actions_[&command] = std::move(run);
}

void CommandLine::AddDatabaseName(CLI::App& command) {
  variables_.Add(
      AddText(command, "--db", target_.db, "NAME", "The database, if not the default one"),
      "QS_DB");
}

void CommandLine::AddMessage(CLI::App& command) {
  AddText(command, "--message", target_.message, "TEXT", "Why; qs log and qs history show it")
      ->check([](const std::string& text) {
        if (text.size() <= kMaxMessageBytes) return std::string();
        return fmt::format("it has {} bytes; the limit is {}", text.size(), kMaxMessageBytes);
      });
}

void CommandLine::AddTarget(CLI::App& command) {
  const size_t own_options = command.get_options().size();
  const auto add = [&](const std::string& name, const std::string& variable, std::string& member,
                       const std::string& placeholder, const std::string& help) {
    return variables_.Add(AddText(command, name, member, placeholder, help), variable);
  };
  add("--dir", "QS_DIR", target_.dir, "DIR", "Open this directory, with no server");
  add("--server", "QS_SERVER", target_.server, "ADDR",
      "HOST:PORT or unix:PATH; name several to fail over")
      ->delimiter(',')
      ->multi_option_policy(CLI::MultiOptionPolicy::Join)
      ->excludes("--dir");
  AddDatabaseName(command);
  add("--token-file", "QS_TOKEN_FILE", target_.security.token_file, "FILE", "Send its first token");
  TlsOptions& tls = target_.security.tls;
  add("--tls-ca", "QS_TLS_CA", tls.ca_file, "FILE", "Use TLS, trusting these authorities");
  add("--tls-cert", "QS_TLS_CERT", tls.cert_file, "FILE", "Present this client certificate");
  add("--tls-key", "QS_TLS_KEY", tls.key_file, "FILE", "Its private key");
  add("--tls-server-name", "QS_TLS_SERVER_NAME", tls.server_name, "NAME",
      "The name in the server's certificate, if not its host");
  variables_.Add(
      command.add_flag("--insecure", target_.security.insecure, "Allow plain text off loopback"),
      "QS_INSECURE");
  DiscoveryOptions& discovery = target_.discovery;
  add("--consul", "QS_CONSUL", discovery.consul.url, "URL", "The agent, for consul://SERVICE");
  add("--consul-token-file", "QS_CONSUL_TOKEN_FILE", discovery.consul.token_file, "FILE",
      "An ACL token for it");
  add("--dns-server", "QS_DNS_SERVER", discovery.dns_server, "IP:PORT", "Where to look up names");
  AddTime(command, "--timeout", target_.timeout, "How long to wait for the server (30s)");
  const std::vector<CLI::Option*> options = command.get_options();
  for (size_t i = own_options; i < options.size(); ++i) options[i]->group("Database");
}

Outcome CommandLine::Run(std::vector<std::string> words) {
  if (!words.empty() && words.size() <= 2 && words.back() == "-h") words.back() = "--help";
  for (const auto& [command, action] : actions_) {
    if (!words.empty() && command->get_name() == words[0]) {
      QS_RETURN_IF_ERROR(SeparateValues(*command, words));
    }
  }
  try {
    app_.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::Success& help_or_version) {
    app_.exit(help_or_version);
    return Exit::kSuccess;
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> chosen = app_.get_subcommands();
    // After a mistyped flag, or a value such as -x, CLI11 reports a missing argument. Naming the
    // word that it did not recognise helps more.
    const std::vector<std::string> unknown = app_.remaining(/*recurse=*/true);
    const auto first = std::find_if(unknown.begin(), unknown.end(),
                                    [](const std::string& word) { return word != "--"; });
    const std::string cause =
        first == unknown.end() ? error.what() : "did not expect " + Quote(*first);
    return Invalid("{}; see qs {}--help", cause, chosen.empty() ? "" : chosen[0]->get_name() + " ");
  }
  if (app_.get_subcommands().empty()) {
    std::cerr << app_.help();
    return Invalid("name a command");
  }
  CLI::App& command = *app_.get_subcommands()[0];
  QS_RETURN_IF_ERROR(variables_.Apply(command));
  // A variable that is set for everyday reads must not choose the next root.
  if (command.get_name() == "promote" && variables_.Supplied(command.get_option("--server"))) {
    return Invalid("promote does not take QS_SERVER; name the node with --server or --dir");
  }
  return actions_.at(&command)();
}

}  // namespace qs::program
