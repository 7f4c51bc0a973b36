# A toolchain file for the clang in PyPI's package `ziglang`, which brings the headers and libraries of each system.
# ZIG_TARGET is x86_64-windows-gnu, the default, or a Mac's, such as aarch64-macos.11.0.
set(ZIG_TARGET x86_64-windows-gnu CACHE STRING "The system to compile for")
if(NOT ZIG)
  if(NOT Python_EXECUTABLE)
    set(Python_EXECUTABLE python)
  endif()
  execute_process(COMMAND ${Python_EXECUTABLE} -X utf8 -c "import ziglang; print(ziglang.__path__[0])"
                  OUTPUT_VARIABLE zig_folder OUTPUT_STRIP_TRAILING_WHITESPACE ENCODING UTF-8 ERROR_QUIET)
  find_program(ZIG zig PATHS "${zig_folder}" NO_DEFAULT_PATH)
  if(NOT ZIG)
    message(FATAL_ERROR "This build needs clang. Run `pip install ziglang`, which has one, or set CXX to clang++.")
  endif()
endif()
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)

if(ZIG_TARGET MATCHES "^aarch64-macos")
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_SYSTEM_PROCESSOR arm64)
elseif(NOT CMAKE_HOST_WIN32)
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
endif()

set(CMAKE_CXX_COMPILER "${ZIG}" c++ -target ${ZIG_TARGET})
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_COMMAND> -E rm -f <TARGET>" "\"${ZIG}\" ar qcs <TARGET> <OBJECTS>")
set(CMAKE_STRIP "" CACHE FILEPATH "The linker strips")
# zig compiles its C and C++ libraries on first use, which takes minutes, and again for each other choice of optimising
# and stripping. So CMake's own trials get the same ones as the module.
set(CMAKE_CXX_FLAGS_INIT "-O2 -s -fomit-frame-pointer")
set(CMAKE_TRY_COMPILE_CONFIGURATION Release)
