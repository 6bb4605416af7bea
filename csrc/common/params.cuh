// Checks that Python has laid out a kernel's Params as the compiler does (runtime/params.py).
#pragma once

namespace ext {

enum class MemberKind { kInteger, kFloat, kPointer, kOther };

template <class T>
constexpr MemberKind kKindOf = __is_class(T) ? MemberKind::kOther : MemberKind::kInteger;
template <class T>
constexpr MemberKind kKindOf<T*> = MemberKind::kPointer;
template <>
constexpr MemberKind kKindOf<float> = MemberKind::kFloat;
template <>
constexpr MemberKind kKindOf<double> = MemberKind::kFloat;

template <class T>
constexpr MemberKind kind_at(const T*) {
  return kKindOf<T>;
}

}  // namespace ext

// NVRTC has no offsetof.
#define EXT_CHECK_MEMBER(member, offset, bytes, kind)                                          \
  static_assert(__INTADDR__(&((Params*)0)->member) == offset &&                                \
                    sizeof(((Params*)0)->member) == bytes &&                                   \
                    ext::kind_at(decltype (&((Params*)0)->member)()) == ext::MemberKind::kind, \
                "Python gives " #member " another offset or type than Params has")
