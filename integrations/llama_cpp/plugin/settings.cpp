#include "plugin/settings.h"

#include <algorithm>
#include <atomic>
#include <set>
#include <string>

#include "common/errors.h"
#include "system/environment.h"
#include "system/files.h"

namespace tightkv::llama {
namespace {

using detail::refuse;

constexpr std::size_t kLargestSettings = 1 << 16;
constexpr std::string_view kBlanks = " \t";

// Never freed, as ggml may call the plugin while the program exits.
std::atomic<const detail::HostOptions*> from_file = nullptr;

std::string_view without_blanks(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

bool says_nothing(std::string_view text) {
  return without_blanks(text).empty() || without_blanks(text).front() == '#';
}

/// Takes "--store-size" and "TIGHTKV_STORE_SIZE" too, as people copy them from commands.
std::string option_in(std::string_view text) {
  std::string name(text.substr(text.starts_with("--") ? 2 : 0));
  std::replace(name.begin(), name.end(), '-', '_');
  std::string known;
  for (const std::string_view option : detail::kHostOptions) {
    if (name == option || name == detail::variable_of(option)) return std::string(option);
    known.append(known.empty() ? "" : ", ").append(option);
  }
  refuse("there is no setting \"", text, "\"; use one of ", known);
}

/// Without quotes or a comment. A backslash is no escape, since Windows' paths are full of them.
std::string_view value_in(std::string_view text) {
  if (text.starts_with('"') || text.starts_with('\'')) {
    for (std::size_t end = 1; end < text.size(); ++end) {
      if (text[end] == text.front() && says_nothing(text.substr(end + 1)))
        return text.substr(1, end - 1);
    }
    refuse("the value ", text, " has no closing quote at its end; add one");
  }
  if (says_nothing(text)) return {};
  return without_blanks(text.substr(0, std::min(text.find(" #"), text.find("\t#"))));
}

bool has_variable(std::string_view option) {
  return !detail::system::variable(detail::variable_of(option).c_str()).empty();
}

class SettingsReader {
 public:
  explicit SettingsReader(std::filesystem::path folder) : folder_(std::move(folder)) {}

  void take(std::string_view line) {
    if (says_nothing(line)) return;
    const std::size_t equals = line.find('=');
    if (equals == std::string_view::npos)
      refuse("\"", line, "\" is no setting; write it as in \"format = int4\"");
    const std::string name = option_in(without_blanks(line.substr(0, equals)));
    if (!seen_.insert(name).second) refuse(name, " is set a second time; keep one of the lines");
    std::string value(value_in(without_blanks(line.substr(equals + 1))));
    if (value.empty() || has_variable(name)) return;
    // A relative store lies beside the file, wherever the host was started.
    if (name == "store" && value.find("://") == std::string::npos) {
      const std::filesystem::path store = detail::system::path_of(value);
      if (*store.begin() != "~" && !store.has_root_directory()) value = (folder_ / store).string();
    }
    detail::set_host_option(options, name, value, name);
  }

  detail::HostOptions options;

 private:
  std::filesystem::path folder_;
  std::set<std::string> seen_;
};

std::string text_of_settings(const std::filesystem::path& path) try {
  const detail::system::InputFile file(path);
  if (file.size() > kLargestSettings)
    refuse(path.string(), " has ", file.size(), " bytes; settings take ", kLargestSettings,
           " at most, so replace it");
  std::string text(file.size(), 0);
  if (!file.read(0, std::as_writable_bytes(std::span(text))))
    refuse(path.string(), " changed as it was read; start the program again");
  if (text.find('\0') != std::string::npos)
    refuse(path.string(), ", line 1: the file is UTF-16, or no text; save it as UTF-8");
  return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
} catch (const std::filesystem::filesystem_error& failure) {
  if (failure.code() == std::errc::no_such_file_or_directory) return {};
  refuse(path.string(), " cannot be read (", failure.code().message(),
         "); make it a file that this user may read");
}

}  // namespace

void read_settings(const std::filesystem::path& file) {
  if (from_file != nullptr) return;
  const std::string whole = text_of_settings(file);
  SettingsReader reader(file.parent_path());
  std::string_view rest = whole;
  for (int number = 1; !rest.empty(); ++number) {
    const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<std::size_t>(rest.size(), 1));
    try {
      reader.take(line);
    } catch (const std::invalid_argument& refusal) {
      refuse(file.string(), ", line ", number, ": ", refusal.what());
    }
  }
  from_file = new detail::HostOptions(std::move(reader.options));
}

detail::HostOptions settings() {
  const detail::HostOptions* base = from_file;
  return detail::host_options(base != nullptr ? *base : detail::HostOptions{});
}

bool store_is_asked_for() noexcept try {
  const detail::HostOptions* base = from_file;
  return (base != nullptr && !base->store.empty()) || has_variable("store");
} catch (const std::bad_alloc&) {
  return true;  // Only a folder's name could take memory.
}

}  // namespace tightkv::llama
