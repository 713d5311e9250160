"""How a build reaches what is private: package indexes, logins and certificate authorities."""
