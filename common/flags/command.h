#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "common/rpc/address.h"

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace gradsum {

// What a command does once its flags are parsed.
using Action = std::function<absl::Status()>;

// The main function of every gradsum program: `define` adds the flags and subcommands to the app.
// Each command gets --help and --version. Returns the exit code.
int RunProgram(const std::string& name, int argc, char** argv,
               const std::function<Action(CLI::App&)>& define);

// A flag that takes a whole number from `least` to `most`.
CLI::Option* AddCount(CLI::App& app, const std::string& flag, std::optional<int64_t>& value,
                      int64_t most, const std::string& help, int64_t least = 1);

CLI::Option* AddConnectTimeout(CLI::App& app, std::optional<int64_t>& seconds);
absl::Duration ConnectTimeout(std::optional<int64_t> seconds);

// ParseAddressFlag reads an address to listen on, and ParsePeerFlag an address to connect to.
absl::StatusOr<Address> ParseAddressFlag(const std::string& flag, const std::string& text);
absl::StatusOr<Address> ParsePeerFlag(const std::string& flag, const std::string& text);

}  // namespace gradsum
