// Who may change a file.
#include "system/files.h"
#include "system/windows/calls.h"
// These need windows.h.
#include <aclapi.h>
#include <sddl.h>

namespace tightkv::detail::system {
namespace {

constexpr ACCESS_MASK kRightsToChange = FILE_ADD_FILE | FILE_ADD_SUBDIRECTORY | FILE_DELETE_CHILD |
                                        DELETE | WRITE_DAC | WRITE_OWNER | GENERIC_WRITE |
                                        GENERIC_ALL;

[[noreturn]] void fail_to_name_user() {
  throw std::system_error(static_cast<int>(GetLastError()), std::system_category(),
                          "cannot tell which user this is");
}

PSID this_user() {
  static struct Record {
    Record() {
      HANDLE token = nullptr;
      if (OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token) == 0) fail_to_name_user();
      const Object closer(token);
      DWORD length = 0;
      if (GetTokenInformation(token, TokenUser, this, sizeof(*this), &length) == 0)
        fail_to_name_user();
    }

    TOKEN_USER user{};
    BYTE room[SECURITY_MAX_SID_SIZE]{};
  } record;
  return record.user.User.Sid;
}

/// Administrators can change anything anyway, and own what the user makes when elevated. The rights
/// of an app's container only narrow those of its user.
bool is_trusted(PSID who) {
  constexpr BYTE kAppContainerAuthority = 15;
  for (const WELL_KNOWN_SID_TYPE known : {WinLocalSystemSid, WinBuiltinAdministratorsSid,
                                          WinCreatorOwnerSid, WinCreatorOwnerRightsSid}) {
    if (IsWellKnownSid(who, known) != 0) return true;
  }
  return EqualSid(who, this_user()) != 0 ||
         GetSidIdentifierAuthority(who)->Value[5] == kAppContainerAuthority;
}

PSECURITY_DESCRIPTOR private_descriptor() {
  wchar_t* user = nullptr;
  if (ConvertSidToStringSidW(this_user(), &user) == 0) fail_to_name_user();
  const LocalMemory freer(user);
  // It inherits nothing, and passes full access for these three on to all that is made inside.
  const std::wstring text =
      L"D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;" + std::wstring(user) + L")";
  PSECURITY_DESCRIPTOR descriptor = nullptr;
  if (ConvertStringSecurityDescriptorToSecurityDescriptorW(text.c_str(), SDDL_REVISION_1,
                                                           &descriptor, nullptr) == 0)
    fail_to_name_user();
  return descriptor;
}

}  // namespace

SECURITY_ATTRIBUTES* private_to_user() {
  static SECURITY_ATTRIBUTES attributes{sizeof(attributes), private_descriptor(), FALSE};
  return &attributes;
}

void make_private_directory(const Path& path) {
  if (CreateDirectoryW(long_form(path).c_str(), private_to_user()) != 0) return;
  const DWORD error = GetLastError();
  if (error != ERROR_ALREADY_EXISTS) fail_with("cannot create", path, error);
}

bool others_can_write(const Path& path) {
  PSID owner = nullptr;
  ACL* list = nullptr;
  PSECURITY_DESCRIPTOR descriptor = nullptr;
  if (GetNamedSecurityInfoW(long_form(path).c_str(), SE_FILE_OBJECT,
                            OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION, &owner, nullptr,
                            &list, nullptr, &descriptor) != ERROR_SUCCESS)
    return false;
  const LocalMemory freer(descriptor);
  // Without a list, as on FAT, everyone may do anything.
  if (list == nullptr || owner == nullptr || !is_trusted(owner)) return true;
  void* entry = nullptr;
  for (DWORD i = 0; GetAce(list, i, &entry) != 0; ++i) {
    auto* grant = static_cast<ACCESS_ALLOWED_ACE*>(entry);
    if (grant->Header.AceType == ACCESS_ALLOWED_ACE_TYPE && (grant->Mask & kRightsToChange) != 0 &&
        !is_trusted(&grant->SidStart))
      return true;
  }
  return false;
}

}  // namespace tightkv::detail::system
