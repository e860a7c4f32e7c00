// What only Windows' own calls can check.
#include <gtest/gtest.h>

#include "cache/host_options.h"
#include "storage/temporary_folder.h"
#include "system/environment.h"
#include "system/files.h"
#include "system/process.h"
#include "system/windows/calls.h"
// It needs windows.h.
#include <sddl.h>

namespace tightkv::detail::system {
namespace {

TEST(Windows, AVariableIsUtf8AtAnyLength) {
  const std::wstring value = L"é \U0001F642" + std::wstring(1000, L'a');
  SetEnvironmentVariableW(L"TIGHTKV_TEST", value.c_str());
  EXPECT_EQ(variable("TIGHTKV_TEST"), "é \U0001F642" + std::string(1000, 'a'));
  SetEnvironmentVariableW(L"TIGHTKV_TEST", nullptr);
  EXPECT_EQ(variable("TIGHTKV_TEST"), "");
}

TEST(Windows, ATildeIsTheUsersProfile) {
  HostOptions options;
  set_host_option(options, "store", "~\\é", "store");
  EXPECT_EQ(options.store, Path(_wgetenv(L"USERPROFILE")) / L"é");
}

TEST(Windows, AShareKeepsItsServerAndADeviceIsNotReplaced) {
  EXPECT_EQ(whole_path(LR"(\\server\share/a/../b)").native(), LR"(\\server\share\b)");
  EXPECT_EQ(long_form(LR"(\\server\share\b)"), LR"(\\?\UNC\server\share\b)");
  EXPECT_THROW(file_to_replace("NUL"), std::filesystem::filesystem_error);
}

TEST(Windows, PublishedMemoryIsFoundByItsNameAndProcess) {
  static auto* const words = static_cast<int*>(publish("tightkv-test", 2 * sizeof(int)));
  ASSERT_NE(words, nullptr);
  const std::string name = "Local\\tightkv-test-" + std::to_string(GetCurrentProcessId());
  const Object mapping(OpenFileMappingA(FILE_MAP_READ, FALSE, name.c_str()));
  const auto* seen = static_cast<int*>(MapViewOfFile(mapping.get(), FILE_MAP_READ, 0, 0, 0));
  ASSERT_NE(seen, nullptr);
  words[1] = 7;
  EXPECT_EQ(seen[1], 7);
  UnmapViewOfFile(seen);
}

TEST(Windows, OthersCanWriteOnlyWhereTheyAreGrantedThat) {
  const test::TemporaryFolder folder;
  const auto grant_everyone = [&](const std::wstring& rights) {
    const std::wstring text = L"D:P(A;;FA;;;OW)(A;;" + rights + L";;;WD)";
    PSECURITY_DESCRIPTOR descriptor = nullptr;
    ConvertStringSecurityDescriptorToSecurityDescriptorW(text.c_str(), SDDL_REVISION_1, &descriptor,
                                                         nullptr);
    const LocalMemory freer(descriptor);
    EXPECT_NE(SetFileSecurityW(folder.path.c_str(), DACL_SECURITY_INFORMATION, descriptor), 0);
  };
  grant_everyone(L"FR");
  EXPECT_FALSE(others_can_write(folder.path));
  grant_everyone(L"FA");
  EXPECT_TRUE(others_can_write(folder.path));
}

}  // namespace
}  // namespace tightkv::detail::system
