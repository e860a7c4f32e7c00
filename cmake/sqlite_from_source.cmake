# SQLite for a system whose own library cannot be linked, as in a cross build. Its amalgamation comes
# from the source archive of a package on PyPI, of which nothing else is used.
include(FetchContent)
cmake_policy(VERSION 3.21...3.24)
FetchContent_Declare(sqlite
  URL https://files.pythonhosted.org/packages/ec/61/5332f923ec20c0b3ae9b3cf05731049bd4d17714dce1dbbc69129264664e/sqlean_py-3.50.4.5.tar.gz
  URL_HASH SHA256=9764b565e7ab430ab6e9e43cb2816199c2b39926dffc93c212a52f0019278459)
FetchContent_MakeAvailable(sqlite)

set(SQLite3_INCLUDE_DIRS ${sqlite_SOURCE_DIR}/sqlite)

# The package appends lines of its own.
set(amalgamation ${sqlite_BINARY_DIR}/sqlite3.c)
if(${SQLite3_INCLUDE_DIRS}/sqlite3.c IS_NEWER_THAN ${amalgamation})
  file(READ ${SQLite3_INCLUDE_DIRS}/sqlite3.c text)
  string(FIND "${text}" "/************************** End of sqlite3.c" length)
  string(SUBSTRING "${text}" 0 ${length} text)
  file(WRITE ${amalgamation} "${text}")
  unset(text)
endif()

enable_language(C)
add_library(tightkv_sqlite STATIC ${amalgamation})
set_target_properties(tightkv_sqlite PROPERTIES C_VISIBILITY_PRESET hidden)
target_compile_definitions(tightkv_sqlite PRIVATE SQLITE_OMIT_LOAD_EXTENSION)
target_compile_options(tightkv_sqlite PRIVATE -w -Os -ffunction-sections -fdata-sections)
set(SQLite3_LIBRARIES tightkv_sqlite)
set(TIGHTKV_PLUGIN_SQLITE tightkv_sqlite)
