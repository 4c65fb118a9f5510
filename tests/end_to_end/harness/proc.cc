#include "tests/end_to_end/harness/proc.h"

#include <cctype>
#include <filesystem>
#include <map>
#include <sstream>
#include <string>

#include "tests/support/scratch_dir.h"

namespace gradsum::test {
namespace {

// Empty if the process is gone.
std::string StatusField(pid_t pid, const std::string& field) {
  const std::string status = ReadFile("/proc/" + std::to_string(pid) + "/status");
  const std::string label = "\n" + field + ":";
  const size_t start = status.find(label);
  std::string value;
  if (start != std::string::npos) std::istringstream(status.substr(start + label.size())) >> value;
  return value;
}

}  // namespace

std::vector<pid_t> ProcessTree(pid_t root) {
  std::map<std::string, std::vector<pid_t>> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const std::string name = entry.path().filename();
    if (std::isdigit(name.front()) == 0) continue;
    const pid_t pid = std::stoi(name);
    children[StatusField(pid, "PPid")].push_back(pid);
  }
  std::vector<pid_t> tree = {root};
  for (size_t i = 0; i < tree.size(); ++i) {
    const std::vector<pid_t>& next = children[std::to_string(tree[i])];
    tree.insert(tree.end(), next.begin(), next.end());
  }
  return tree;
}

bool IsAlive(pid_t pid) {
  const std::string state = StatusField(pid, "State");
  return !state.empty() && state != "Z" && state != "X";
}

int64_t AnonymousKib(pid_t pid) { return std::stoll(StatusField(pid, "RssAnon")); }

}  // namespace gradsum::test
