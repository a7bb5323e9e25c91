# Built by build-rpm, from files that are already laid out.
%global debug_package %{nil}
%global _build_id_links none
# The man pages are compressed already.
%global __brp_compress %{nil}

Name: jobfence
Version: %{program_version}
Release: %{package_release}
Summary: Job daemon for shared machines, with a cgroup v2 fence
Group: System Environment/Daemons
License: Apache-2.0
Requires: systemd

%description
When a job misbehaves, only that job suffers, it leaves nothing behind, and its
report gives the true reason. jobfence has a queue of its own with Slurm's
commands, and can stand in for slurmd.

%install
cp -a %{staged}/. %{buildroot}

%post
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  # Never the keeper, which holds the jobs. A first install starts nothing.
  systemctl try-restart jobfence.service jobfence-slurmd.service || :
fi

%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
  /usr/share/jobfence/end-jobs || :
  systemctl disable --now jobfence.service jobfence-slurmd.service || :
fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
  # With its file gone, the keeper no longer refuses to stop.
  systemctl daemon-reload || :
  if systemctl --quiet is-active jobfence-keeper.service; then
    systemctl stop jobfence-keeper.service || :
  fi
fi

%files
%dir /etc/jobfence
%config(noreplace) /etc/jobfence/config.toml
%config(noreplace) /etc/enroot/hooks.d/50-jobfence.sh
/usr/bin/jobfence
/usr/lib/systemd/system/jobfence*.service
/usr/lib/tmpfiles.d/jobfence.conf
/usr/share/jobfence
%doc /usr/share/doc/jobfence
/usr/share/man/man1/jobfence*
/usr/share/bash-completion/completions/jobfence
/usr/share/fish/vendor_completions.d/jobfence.fish
/usr/share/zsh/site-functions/_jobfence

%changelog
* %{changed_on} %{packager} - %{version}-%{release}
- The changes are in /usr/share/doc/jobfence/CHANGELOG.md
