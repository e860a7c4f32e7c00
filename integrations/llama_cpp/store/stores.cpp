#include "store/stores.h"

#include <map>
#include <mutex>

#include "plugin/messages.h"
#include "plugin/settings.h"
#include "system/process.h"

namespace tightkv::llama {
namespace {

struct OpenStores {
  std::mutex mutex;
  // By process too, since a child of fork() needs a writer of its own.
  std::map<std::pair<long, std::filesystem::path>, detail::NamedStore> by_folder;
};

OpenStores& open_stores() {
  static auto* const all = new OpenStores;
  return *all;
}

void flush_stores() {
  const std::lock_guard lock(open_stores().mutex);
  for (auto& [folder, store] : open_stores().by_folder) store.flush();
}

}  // namespace

detail::NamedStore* current_store() noexcept try {
  if (!store_is_asked_for()) return nullptr;
  const detail::HostOptions options = settings();
  OpenStores& all = open_stores();
  const std::lock_guard lock(all.mutex);
  const auto [store, is_new] =
      all.by_folder.try_emplace({detail::system::process_id(), options.store}, options.store,
                                [](std::string_view line) { report({line}); });
  store->second.set_bound(options.store_size);
  if (is_new && all.by_folder.size() == 1) detail::system::call_before_ending(flush_stores);
  return &store->second;
} catch (const std::invalid_argument&) {
  return nullptr;  // A cache says so, as it is left.
} catch (const std::exception& failure) {
  report({"storing no prompts: ", explain(failure)});
  return nullptr;
}

}  // namespace tightkv::llama
