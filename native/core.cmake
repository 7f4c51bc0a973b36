# Defines the library `core`: everything but the Python bindings.
option(NSPEED_WERROR "Treat compiler warnings as errors" OFF)
set(NSPEED_ISAS "" CACHE STRING "The instruction sets to compile, such as avx2;scalar. Empty means all.")

# MinGW's GCC does not align AVX values on the stack, and the kernels use GNU's extensions and flags.
if(WIN32 AND (MSVC OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  message(FATAL_ERROR "On Windows, nspeed compiles only with clang++, and this is ${CMAKE_CXX_COMPILER}. "
                      "Unset CXX and CMAKE_GENERATOR, and pip's build brings its own clang.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

set(native ${CMAKE_CURRENT_LIST_DIR})
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE ${native} ${CMAKE_CURRENT_BINARY_DIR})
# The compiler may not fuse a multiply and an add on its own: it would do so in one tile shape and not in another.
target_compile_options(settings INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra
                                          $<$<BOOL:${NSPEED_WERROR}>:-Werror>)
if(APPLE OR WIN32)  # Their threads have as little as 512 kB of stack, and a kernel's calls nest a few frames deep.
  target_compile_options(settings INTERFACE -Wframe-larger-than=200000)
endif()

# A full build joins files, which then share their headers and helpers. Whoever picks instruction sets is at work on the
# code, and wants a change to recompile little.
string(COMPARE EQUAL "${NSPEED_ISAS}" "" unity)

set(joined collectives dispatch executor kv_cache ops/all_gather ops/head_linear ops/pooling ops/rowwise pool probe
           quantizer/byte_matrix quantizer/rounding retile weight)
set(apart ops/attention ops/experts ops/matmul ops/recurrent ops/routing)  # Their private names would clash.
list(TRANSFORM joined REPLACE ".+" "${native}/\\0.cpp")
list(TRANSFORM apart REPLACE ".+" "${native}/\\0.cpp")
add_library(core STATIC ${joined} ${apart})
target_link_libraries(core PUBLIC settings Threads::Threads)
set_target_properties(core PROPERTIES UNITY_BUILD ${unity} UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(${apart} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(system OBJECT ${native}/system/cpu.cpp ${native}/system/$<IF:$<BOOL:${WIN32}>,windows,posix>.cpp)
target_link_libraries(system PRIVATE settings)
target_sources(core PRIVATE $<TARGET_OBJECTS:system>)

# Compiles files of kernel_sets/ over the vector layer isa/<LAYER>.h: all the usual ones, or the TABLES that replace
# those of BASE. The first instruction set added that a CPU can run is its default.
function(add_kernels isa)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LAYER;BASE" "TABLES;FLAGS")
  if(NSPEED_ISAS AND NOT isa IN_LIST NSPEED_ISAS)
    return()
  endif()
  if(NSPEED_ISAS AND arg_BASE AND NOT arg_BASE IN_LIST NSPEED_ISAS)
    message(FATAL_ERROR "NSPEED_ISAS has ${isa}, which needs ${arg_BASE} too.")
  endif()
  if(NOT arg_BASE)
    set(arg_TABLES attention floats inputs int8 quantizer rows)
  endif()
  list(TRANSFORM arg_TABLES REPLACE ".+" "${native}/kernel_sets/\\0.cpp" OUTPUT_VARIABLE files)
  list(TRANSFORM arg_TABLES REPLACE ".+" "X(\\0)" OUTPUT_VARIABLE calls)
  list(JOIN calls "" calls)
  add_library(kernels_${isa} OBJECT ${files} ${native}/kernel_sets/kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE NS_ISA=${isa} NS_ISA_HEADER="isa/${arg_LAYER}.h" NS_TABLES=${calls}
                                                    $<$<BOOL:${arg_BASE}>:NS_BASE=${arg_BASE}>)
  target_compile_options(kernels_${isa} PRIVATE ${arg_FLAGS})
  target_link_libraries(kernels_${isa} PRIVATE settings)
  set_target_properties(kernels_${isa} PROPERTIES UNITY_BUILD ${unity} UNITY_BUILD_BATCH_SIZE 0)
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
  set(isas "${isas} X(${isa})" PARENT_SCOPE)
endfunction()

set(avx2 -mavx2 -mfma -mf16c)
set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx512_bf16 TABLES bf16 LAYER avx512_bf16 BASE avx512_vnni FLAGS ${avx512} -mavx512bf16)
  add_kernels(avx512_vnni LAYER avx512 FLAGS ${avx512})
  add_kernels(avx_vnni TABLES attention int8 quantizer LAYER avx_vnni BASE avx2 FLAGS ${avx2} -mavxvnni)
  add_kernels(avx2 LAYER avx2 FLAGS ${avx2})
  # No real hardware has run this one, so it is behind sets that every such CPU has: only NSPEED_ISA selects it.
  add_kernels(amx TABLES amx LAYER amx BASE avx512_bf16 FLAGS ${avx512} -mamx-tile -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  if(APPLE)  # Every Mac's processor has the dot product, and its compilers spell -march in different ways.
    set(i8mm "SHELL:-Xclang -target-feature -Xclang +i8mm")
  else()
    set(neon -march=armv8.2-a+dotprod)
    set(i8mm ${neon}+i8mm)
  endif()
  # GCC's first scheduling pass hoists loads until the sums spill.
  set(in_order $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_kernels(neon_i8mm TABLES i8mm LAYER neon_i8mm BASE neon FLAGS ${i8mm} ${in_order})
  add_kernels(neon LAYER neon FLAGS ${neon} ${in_order})
endif()
add_kernels(scalar LAYER scalar FLAGS -O2)
foreach(isa IN LISTS NSPEED_ISAS)
  if(NOT TARGET kernels_${isa})
    message(FATAL_ERROR "NSPEED_ISAS has ${isa}, which is no instruction set of ${CMAKE_SYSTEM_PROCESSOR}.")
  endif()
endforeach()
file(CONFIGURE OUTPUT compiled_isas.h CONTENT "#define NS_COMPILED_ISAS(X)${isas}\n")
