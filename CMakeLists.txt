cmake_minimum_required(VERSION 3.20)
project(recjax LANGUAGES NONE)

# In the checkout, recjax/configs is a link to this folder; a wheel needs the files themselves.
if(NOT SKBUILD_STATE STREQUAL "editable")
  install(DIRECTORY configs/ DESTINATION recjax/configs FILES_MATCHING PATTERN "*.toml")
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "Found no GCC or Clang, so recjax is built without the cpu kernel and key map.")
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib_folder
  COMMAND_ERROR_IS_FATAL ANY)

add_library(recjax MODULE
  native/digits.cc native/kernels.cc native/key_map.cc native/pages.cc native/rows.cc
  native/sort.cc native/vocabulary.cc)
target_include_directories(recjax SYSTEM PRIVATE "${jaxlib_folder}/include")
target_link_libraries(recjax PRIVATE Threads::Threads)
target_compile_features(recjax PRIVATE cxx_std_17)
# -fopenmp-simd only honours "#pragma omp simd"; it links no OpenMP runtime.
target_compile_options(recjax PRIVATE
  -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd)
# GCC would clear and copy a row with memset and memcpy, which keeps it out of the registers.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(native/rows.cc PROPERTIES
    COMPILE_OPTIONS -fno-tree-loop-distribute-patterns)
endif()
# The second dot keeps tools from taking the library for a Python module.
set_target_properties(recjax PROPERTIES
  SUFFIX ".native.so" CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
install(TARGETS recjax LIBRARY DESTINATION recjax/embeddings)
