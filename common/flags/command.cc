#include "common/flags/command.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <CLI/CLI.hpp>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>

#include "common/base/child_process.h"
#include "common/base/log.h"
#include "common/base/process_setup.h"
#include "common/base/status.h"
#include "common/config/suggest.h"

namespace gradsum {
namespace {

// Makes `--gpus 0 1` one value. A flag that took many values would swallow the arguments after it.
std::vector<std::string> JoinGpuLists(int argc, char** argv) {
  std::vector<std::string> words;
  bool in_list = false;
  for (int i = 1; i < argc; ++i) {
    const std::string word = argv[i];
    if (in_list && !word.empty() && word.find_first_not_of("0123456789,") == std::string::npos) {
      words.back() += "," + word;
      continue;
    }
    in_list = (!words.empty() && words.back() == "--gpus") || absl::StartsWith(word, "--gpus=");
    words.push_back(word);
  }
  return words;
}

void AddStandardFlags(CLI::App& app) {
  app.set_version_flag("--version", "gradsum " GRADSUM_VERSION);
  app.add_option_function<int>(ChildProcess::kParentFlag,
                               [](int parent) {
                                 DieWithParent(parent);
                                 LeaveLoggingToServer();
                               })
      ->group("");
  // Unknown words are reported here, with a suggestion, before a missing flag is.
  app.allow_extras();
  for (CLI::App* command : app.get_subcommands(nullptr)) AddStandardFlags(*command);
}

absl::Status CheckAllKnown(const CLI::App& app) {
  if (const std::vector<std::string> unknown = app.remaining(); !unknown.empty()) {
    const std::string word = unknown[0].substr(0, unknown[0].find('='));
    std::vector<std::string> choices;
    if (absl::StartsWith(word, "-")) {
      for (const CLI::Option* option : app.get_options()) {
        if (option->nonpositional() && !option->get_group().empty()) {
          choices.push_back(option->get_name());
        }
      }
      const bool takes_job = app.get_option_no_throw("JOB") != nullptr;
      return BadInput("unknown flag \"", word, "\"; ", Suggest(word, choices),
                      takes_job ? "\njob settings have no dashes: epochs=1 optimizer.lr=0.1" : "");
    }
    for (const CLI::App* command : app.get_subcommands(nullptr)) {
      choices.push_back(command->get_name());
    }
    if (choices.empty()) return BadInput("unexpected argument \"", unknown[0], "\"; see --help");
    return BadInput("unknown command \"", word, "\"; ", Suggest(word, choices));
  }
  for (const CLI::App* command : app.get_subcommands()) {
    GRADSUM_RETURN_IF_ERROR(CheckAllKnown(*command));
  }
  return absl::OkStatus();
}

}  // namespace

int RunProgram(const std::string& name, int argc, char** argv,
               const std::function<Action(CLI::App&)>& define) {
  SetUpProcess();
  CLI::App app("", name);
  const Action action = define(app);
  AddStandardFlags(app);
  std::vector<std::string> words = JoinGpuLists(argc, argv);
  std::ranges::reverse(words);  // As CLI11 wants them.
  try {
    app.parse(std::move(words));
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return ReportExit(BadInput(error.what(), "; see --help"));
  }
  const absl::Status known = CheckAllKnown(app);
  return ReportExit(known.ok() ? action() : known);
}

CLI::Option* AddCount(CLI::App& app, const std::string& flag, std::optional<int64_t>& value,
                      int64_t most, const std::string& help, int64_t least) {
  const auto read = [flag, least, most, &value](const std::string& text) {
    int64_t count = 0;
    if (!absl::SimpleAtoi(text, &count) || count < least || count > most) {
      throw CLI::ValidationError(absl::StrCat(flag, " takes a whole number from ", least, " to ",
                                              most, ", not \"", text, "\""));
    }
    value = count;
  };
  return app.add_option_function<std::string>(flag, read, help)->type_name("N");
}

CLI::Option* AddConnectTimeout(CLI::App& app, std::optional<int64_t>& seconds) {
  return AddCount(app, "--connect-timeout", seconds, 1'000'000'000,
                  "How long to wait for the server. Default: 600")
      ->type_name("SECONDS");
}

absl::Duration ConnectTimeout(std::optional<int64_t> seconds) {
  return absl::Seconds(seconds.value_or(600));
}

absl::StatusOr<Address> ParseAddressFlag(const std::string& flag, const std::string& text) {
  absl::StatusOr<Address> address = Address::Parse(text);
  GRADSUM_RETURN_IF_ERROR(WithContext(address.status(), flag));
  return address;
}

absl::StatusOr<Address> ParsePeerFlag(const std::string& flag, const std::string& text) {
  GRADSUM_ASSIGN_OR_RETURN(Address address, ParseAddressFlag(flag, text));
  if (address.port == 0) return BadInput(flag, ": no server can be at port 0");
  return address;
}

}  // namespace gradsum
